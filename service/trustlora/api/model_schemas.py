"""The shapes of the requests and replies about models."""

from collections import Counter
from datetime import datetime
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

from trustlora.api.writes import ImpactReply
from trustlora.app import Service
from trustlora.store.models import ModelEvent, ModelRecord
from trustlora.tenants.policy import VersionNumber


class VersionSummary(BaseModel):
    """One version of a model."""

    version: int
    digest: str = Field(description="Of the base: backbone, task delta, head and preprocessing.")
    content: str = Field(description="A digest of all its files, tables and images too.")
    labels: list[str]
    backbone: str
    size: int = Field(description="Of its files, in bytes.")
    created_at: datetime
    loaded: bool = Field(description="Whether this replica has it on the device.")
    tenants: int = Field(description="How many it serves.")


class ModelSummary(BaseModel):
    """A model, and its versions from the oldest on."""

    name: str
    live: int
    previous: int | None = Field(description="The version that a rollback would make live.")
    versions: list[VersionSummary]

    @classmethod
    def of(
        cls, model: ModelRecord, service: Service, users: Counter[tuple[str, int | None]]
    ) -> Self:
        earlier = model.rolled_back()
        versions = [
            VersionSummary(
                version=number,
                digest=own.base,
                content=own.content,
                labels=own.labels,
                backbone=own.backbone,
                size=own.size,
                created_at=own.created_at,
                loaded=bool((runtime := service.registry.opened(own)) and runtime.engine),
                tenants=users[model.name, number],
            )
            for number, own in model.versions.items()
        ]
        previous = earlier.live if earlier else None
        return cls(name=model.name, live=model.live, previous=previous, versions=versions)


class ModelList(BaseModel):
    """The models, in the order of their names."""

    models: list[ModelSummary]


class ModelWithHistory(ModelSummary):
    """A model, with all that has been done to it."""

    history: list[ModelEvent] = Field(description="Oldest first.")


class UploadReply(ImpactReply):
    """The version that an upload became, or that a dry run would have made it."""

    name: str
    version: int
    live: int = Field(description="The live version. Only a model's first goes live by itself.")
    digest: str
    labels: list[str]
    same_as: int | None = Field(description="An earlier version with the very same files.")


class Promotion(BaseModel):
    """The version to make live."""

    model_config = ConfigDict(extra="forbid")

    version: VersionNumber = Field(examples=[2])
    force: bool = Field(False, strict=True, description="Go live at once, whomever it hurts.")


class SwitchReply(ImpactReply):
    """A model after a promotion or a rollback, or as a dry run would have left it."""

    name: str
    live: int
    previous: int = Field(description="The version that was live until now.")
    hurt: list[str] = Field(
        description="The tenants that lose their certificate, or come to reject everything."
    )
