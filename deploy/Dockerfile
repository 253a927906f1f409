# One image for the service and its workers: Ray needs the same Python and Ray on every node.
# Build it from the project's root: docker build -f deploy/Dockerfile -t tilemul .

FROM debian:bookworm-slim AS base
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3 \
    && rm -rf /var/lib/apt/lists/*
ENV PATH=/opt/tilemul/bin:$PATH

FROM base AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev python3-venv
COPY . /source
# compose.gpu.yaml adds cuda.
ARG EXTRAS="[storage]"
# Without a working compiler the install would fall back to NumPy; in an image that is a failure.
RUN python3 -m venv /opt/tilemul \
    && pip install --no-cache-dir --constraint /source/constraints.txt "/source$EXTRAS" \
    && python -c "import tilemul_workers._kernels"

FROM base
RUN useradd --uid 10001 --no-create-home --home-dir /tmp tilemul \
    && install --directory --owner tilemul --group tilemul /data
COPY --from=build /opt/tilemul /opt/tilemul
ENV TILEMUL_DATA_DIR=/data
USER 10001
EXPOSE 8000
ENTRYPOINT ["tilemul"]
CMD ["serve", "--host", "0.0.0.0"]
