FROM python:3.14-slim AS build
WORKDIR /source
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY core core
COPY client client
COPY service service
RUN python -m venv --without-pip /opt/normserve \
    && pip --python /opt/normserve/bin/python install --no-cache-dir --only-binary :all: \
        -c requirements.lock '.[postgres,onnx,tracing]'

FROM python:3.14-slim
COPY --from=build /opt/normserve /opt/normserve
# A new volume takes the owner of the directory that it is mounted on.
RUN install -d -o 10001 -g 10001 /data /tmp/kernels
# Kernels are compiled for the processor that they run on, so they cannot be part of the image.
ENV PATH=/opt/normserve/bin:$PATH \
    NUMBA_CACHE_DIR=/tmp/kernels \
    NORMSERVE_HOST=0.0.0.0 \
    NORMSERVE_PORT=8000 \
    NORMSERVE_STORE=/data/normserve.db
USER 10001:10001
VOLUME /data
EXPOSE 8000
# Kubernetes can put a Service's address in NORMSERVE_PORT, which the server passes over too.
HEALTHCHECK --interval=5s --timeout=3s --start-period=60s \
    CMD ["python", "-c", "import http.client as h, os; p = os.environ.get('NORMSERVE_PORT', ''); c = h.HTTPConnection('127.0.0.1', int(p) if p.isdigit() else 8000); c.request('GET', '/readyz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["normserve"]
CMD ["serve"]
