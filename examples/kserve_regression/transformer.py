"""A KServe transformer that normalizes the features, and reverts the prediction.

python transformer.py --predictor_host 127.0.0.1:8081 --predictor_protocol v2 --enable_grpc false

It talks to normserve with KServe's own client, so it needs nothing of normserve's installed.
"""

import os

from kserve import (
    InferenceRESTClient,
    InferInput,
    InferOutput,
    InferRequest,
    InferResponse,
    Model,
    ModelServer,
    RESTConfig,
)

NORMSERVE_URL = os.environ.get("NORMSERVE_URL", "http://127.0.0.1:8000")


class Normalizing(Model):
    def __init__(self) -> None:
        super().__init__("diabetes")
        self.normserve = InferenceRESTClient(RESTConfig(protocol="v2"))
        self.ready = True

    # One method for all three steps, so that revert can use the version that apply did.
    async def predict(self, request: InferRequest, headers: dict[str, str]) -> InferResponse:
        scaled = await self._transform("diabetes@prod", "apply", "features", request.inputs[0])
        features = _as_input("features", scaled.outputs[0])
        prediction = await super().predict(InferRequest(self.name, [features], request.id), headers)
        pinned = f"diabetes@{scaled.parameters['version']}"
        reverted = await self._transform(pinned, "revert", "target", prediction.outputs[0])
        return InferResponse(prediction.id, self.name, reverted.outputs)

    async def _transform(
        self, ref: str, direction: str, member: str, tensor: InferInput | InferOutput
    ) -> InferResponse:
        request = InferRequest(
            ref, [_as_input(member, tensor)], parameters={"direction": direction}
        )
        return await self.normserve.infer(NORMSERVE_URL, request, model_name=ref)


def _as_input(name: str, tensor: InferInput | InferOutput) -> InferInput:
    return InferInput(name, tensor.shape, tensor.datatype, tensor.as_numpy().ravel().tolist())


if __name__ == "__main__":
    ModelServer().start([Normalizing()])
