"""The regression model as a KServe predictor. It sees only normalized numbers.

python predictor.py --http_port 8081 --enable_grpc false
"""

import numpy as np
from kserve import InferOutput, InferRequest, InferResponse, Model, ModelServer


class Regression(Model):
    def __init__(self) -> None:
        super().__init__("diabetes")
        with np.load("weights.npz") as weights:
            self.coefficients, self.intercept = weights["coefficients"], weights["intercept"]
        self.ready = True

    def predict(self, request: InferRequest, headers: dict[str, str]) -> InferResponse:
        rows = request.inputs[0].as_numpy()
        target = rows @ self.coefficients + self.intercept
        output = InferOutput("target", [len(rows), 1], "FP64", target.tolist())
        return InferResponse(request.id, self.name, [output])


if __name__ == "__main__":
    ModelServer().start([Regression()])
