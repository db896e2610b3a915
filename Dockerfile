# For the CPU: --build-arg BASE=python:3.12-bookworm --build-arg EXTRAS=gateway,triton
ARG BASE=nvcr.io/nvidia/tritonserver:26.06-py3
FROM $BASE

# NVIDIA's image has the TensorRT libraries for its own backend, but not their Python bindings.
ARG EXTRAS=gateway,server,tensorrt
COPY . /tmp/tidehorn
RUN PIP_NO_CACHE_DIR=1 /tmp/tidehorn/deploy/install.sh /tmp/tidehorn /opt/tidehorn $EXTRAS && rm -r /tmp/tidehorn
ENV PATH=/opt/tidehorn/bin:$PATH

RUN useradd --create-home --uid 10001 tidehorn && install -d -o tidehorn /models /home/tidehorn/.cache
USER 10001
CMD ["tidehorn", "serve", "--repository", "/models", "--host", "0.0.0.0"]
