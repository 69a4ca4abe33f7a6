"""MLServer with a StandardScaler: in-process workers, and no access log, metrics or gzip."""

import json
import os
import socket
import sys
from pathlib import Path

import joblib
import numpy as np
from sklearn.preprocessing import StandardScaler

from benchmarks.workloads import ROW_MEAN, ROW_STD


def main(port: str, directory: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        grpc_port = probe.getsockname()[1]
    settings = {
        "host": "127.0.0.1",
        "http_port": int(port),
        "grpc_port": grpc_port,
        "parallel_workers": 0,
        "debug": False,
        "metrics_endpoint": None,
        "gzip_enabled": False,
    }
    model = {
        "name": "row",
        "implementation": "mlserver_sklearn.SKLearnModel",
        "parameters": {"uri": "scaler.joblib"},
    }
    os.chdir(directory)
    Path("settings.json").write_text(json.dumps(settings))
    Path("model-settings.json").write_text(json.dumps(model))
    scaler = StandardScaler().fit(np.array([ROW_MEAN - ROW_STD, ROW_MEAN + ROW_STD]))
    joblib.dump(scaler, "scaler.joblib")
    program = Path(sys.executable).with_name("mlserver")
    os.execv(program, [program, "start", "."])


if __name__ == "__main__":
    main(*sys.argv[1:])
