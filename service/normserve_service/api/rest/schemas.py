"""The pydantic models of the routes' queries and JSON bodies."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from normserve.io.codecs.json_text import read_json
from normserve.limits import Limits
from normserve.refs import MAX_VERSION
from normserve.utils.files import Buffer
from normserve_service.api.http.problems import translate_validation_error
from normserve_service.store.writes import MAX_COMMENT_LENGTH

MAX_PARTS = 100_000


LabelTexts = Annotated[
    list[str], Field(default_factory=list, description="`key:value`. Repeat it for several labels.")
]


Actor = Annotated[
    str | None, Field(description="The name of the key in the access file. Null for any other key.")
]
Comment = Annotated[
    str | None, Field(max_length=MAX_COMMENT_LENGTH, description="Why, for the alias's history.")
]


class StrictModel(BaseModel):
    """A model that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid")


class PageQuery(StrictModel):
    limit: int = Field(100, ge=1, le=1000)
    cursor: str = Field("", description="The `next` of the page before.")
    label: LabelTexts


class MoveRequest(StrictModel):
    expected_version: int | None = Field(
        None,
        ge=0,
        le=MAX_VERSION,
        strict=True,
        description="Fail with 409 unless the alias points here. 0 means that it must not exist.",
    )
    comment: Comment = None


class AliasTarget(MoveRequest):
    version: int = Field(ge=1, le=MAX_VERSION, strict=True, examples=[1])


class Prune(StrictModel):
    keep: int = Field(
        ge=1,
        le=MAX_VERSION,
        strict=True,
        description="How many of the newest versions stay.",
        examples=[10],
    )
    keep_rollback: bool = Field(
        True,
        strict=True,
        description="Keep the version that a rollback of each alias would restore.",
    )
    dry_run: bool = Field(False, strict=True, description="Only list what would be deleted.")


class NewFit(StrictModel):
    name: str = Field(examples=["iris"])
    spec: dict[str, Any] = Field(examples=[{"kind": "robust"}])
    labels: dict[str, str] = Field(default_factory=dict)


class Commit(StrictModel):
    parts: int = Field(ge=1, le=MAX_PARTS, strict=True, description="The expected number of parts.")


class FitProgress(BaseModel):
    id: str
    name: str
    spec: dict[str, Any]
    parts: list[int] = Field(description="The parts received so far.")
    expires_at: str = Field(json_schema_extra={"format": "date-time"})
    version: int | None = Field(description="Null until it is committed.")


class VersionInfo(BaseModel):
    name: str
    version: int
    kind: str
    digest: str = Field(description="The SHA-256 of the spec, as compact JSON with sorted keys.")
    created_at: str = Field(json_schema_extra={"format": "date-time"})
    aliases: list[str]
    labels: dict[str, str]
    actor: Actor


class Stats(BaseModel):
    """What the fit observed. Each list has the shape of the feature axes."""

    count: list[Any]
    missing: list[Any] = Field(description="How many values were NaN.")
    mean: list[Any]
    std: list[Any] = Field(description="The population deviation, whatever `ddof` is.")
    min: list[Any]
    max: list[Any]


class Description(VersionInfo):
    spec: dict[str, Any]
    stats: Stats | dict[str, Stats | None] | None = Field(
        description="Null unless it was fitted by normserve. A multi has them for each member."
    )
    quantiles_exact: bool | None = Field(
        description="False if from a sketch. Null for a fit without quantiles."
    )
    origin: dict[str, str] | None = Field(description="For an import, its `format` and details.")
    warnings: list[str]


class Page(BaseModel):
    items: list[VersionInfo]
    next: str | None = Field(description="The `cursor` of the next page, or null on the last.")


class Alias(BaseModel):
    name: str
    alias: str
    version: int | None = Field(description="Null once the alias was deleted.")


class RolledBack(Alias):
    previous_version: int | None = Field(description="Null if the alias had been deleted.")


class Pruned(BaseModel):
    name: str
    deleted: list[int]
    kept: list[int]
    warnings: list[str]


class Move(BaseModel):
    version: int | None
    previous_version: int | None
    moved_at: str = Field(json_schema_extra={"format": "date-time"})
    actor: Actor
    comment: str | None
    rollback: bool = Field(description="Whether it undid an earlier move.")


class AliasHistory(Alias):
    history: list[Move] = Field(description="Oldest first.")


class Health(BaseModel):
    status: str


class Problem(BaseModel):
    """An RFC 9457 problem."""

    type: str
    title: str
    status: int
    code: str = Field(description="Stable, for programs.", examples=["feature_mismatch"])
    detail: str = Field(description="The expected and actual values, and a suggested fix.")


def parse_json[Model: BaseModel](model: type[Model], body: Buffer, limits: Limits) -> Model:
    try:
        return model.model_validate(read_json(body, limits))
    except ValidationError as error:
        raise translate_validation_error(error) from error
