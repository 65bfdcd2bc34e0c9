"""One backbone on the device, which every version that is built on it shares."""

from trustlora.engine.autotune import BackendChoice
from trustlora.engine.banks import AdapterBankCache
from trustlora.engine.int8_choice import Int8Choice
from trustlora.engine.lanes import Lanes
from trustlora.engine.reference import ReferenceRunner
from trustlora.model.network import Network


class SharedBackbone:
    """A backbone's weights, its chosen back end with a runner for each lane, and any in int8.

    A version adds only its head, and its task delta, which runs as one more adapter.
    """

    def __init__(
        self, network: Network, choice: BackendChoice, int8: Int8Choice, lanes: Lanes
    ) -> None:
        self.choice = choice
        self.int8 = int8
        self.layers = network.backbone.layers
        self.reference = ReferenceRunner(network)
        self.network = choice.runner.network
        self.banks = AdapterBankCache(self.network)
        others = range(1, lanes.count_with_express)
        self.runners = [choice.runner, *(choice.runner.for_another_thread() for _ in others)]
