import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trustlora.errors import InvalidId
from trustlora.feedback.prediction_ids import PredictionIdSigner, PredictionRecord
from trustlora.settings import NAME_PATTERN

SIGNER = PredictionIdSigner(b"secret")
digests = st.binary(min_size=6, max_size=6).map(bytes.hex)
records = st.builds(
    PredictionRecord,
    tenant=st.from_regex(NAME_PATTERN, fullmatch=True),
    label_set=digests,
    issued_at=st.floats(0, 1e10),
    revision=st.integers(1, 2**32 - 1),
    scale=digests,
    promise=digests,
    predicted=st.integers(0, 100_000),
    score=st.floats(-1e6, 1e6),
    confidence=st.floats(0, 1, width=32),
    accepted=st.booleans(),
    audit=st.booleans(),
    image=st.integers(-(2**63), 2**63 - 1),
    series=st.integers(0, 2**63 - 1),
    accepted_so_far=st.integers(0, 2**31 - 1),
    rejected_so_far=st.integers(0, 2**31 - 1),
    reference=st.binary(min_size=7, max_size=7).map(bytes.hex),
    max_risk=st.none() | st.floats(1e-6, 1),
    withheld=st.booleans(),
)


@given(records)
def test_an_id_gives_back_its_record_and_is_safe_in_a_url_or_a_spreadsheet(record):
    token = SIGNER.sign(record)
    assert SIGNER.open(token) == record
    assert token[0].isalpha()
    assert len(token) <= 255
    assert set(token) <= set(string.ascii_letters + string.digits + "-_")


@given(records, st.data())
def test_any_change_to_an_id_is_refused(record, data):
    token = SIGNER.sign(record)
    place, letter = data.draw(st.integers(0, len(token) - 1)), data.draw(st.characters())
    changed = {token[:place], token + letter, token[:place] + letter + token[place + 1 :]}
    for forgery in (changed | {token[:-1] + last for last in string.ascii_letters}) - {token}:
        with pytest.raises(InvalidId, match="not issued"):
            SIGNER.open(forgery)


@given(records)
def test_another_services_id_is_forged(record):
    with pytest.raises(InvalidId, match="not issued"):
        SIGNER.open(PredictionIdSigner(b"other").sign(record))
