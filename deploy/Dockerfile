# From the root of the repository:
#   docker build --file deploy/Dockerfile --build-arg EXTRAS=onnx --tag tensorferry .
FROM rust:1.95-bookworm AS build
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv
WORKDIR /src
COPY . .
RUN make wheel

FROM python:3.12-slim-bookworm
# Any of onnx, torch and tensorflow, with commas between them.
ARG EXTRAS=onnx
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends tini && rm -r /var/lib/apt/lists
# hadolint ignore=DL3013
RUN --mount=from=build,source=/src/dist,target=/dist \
    wheel=$(ls /dist/tensorferry-*.whl) && pip install --no-cache-dir "${wheel}[${EXTRAS}]"

# Libraries keep their caches under HOME.
ENV HOME=/tmp \
    TENSORFERRY_MODEL_REPOSITORY=/models \
    TENSORFERRY_HTTP_ADDRESS=0.0.0.0 \
    TENSORFERRY_GRPC_ADDRESS=0.0.0.0 \
    TENSORFERRY_LOG_FORMAT=json
USER 10001
EXPOSE 8000 8001 8002
# tini reaps the processes that a dead worker leaves behind.
ENTRYPOINT ["tini", "--", "tensorferry", "serve"]
