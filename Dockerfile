# docker build -t baton .
# docker build -t baton --build-arg EXTRAS=cuda,nixl,ray .
FROM python:3.12-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
ARG EXTRAS=""
WORKDIR /source
COPY . .
RUN python -m venv /opt/baton \
    && /opt/baton/bin/pip install --no-cache-dir --constraint constraints.txt ".${EXTRAS:+[$EXTRAS]}"

FROM python:3.12-slim
# Triton compiles a launcher for each kernel when a GPU worker starts.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home baton
COPY --from=build /opt/baton /opt/baton
ENV PATH=/opt/baton/bin:$PATH:/usr/local/nvidia/bin BATON_HOST=0.0.0.0
# GKE mounts the NVIDIA driver here, and does not tell the dynamic linker about it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000
EXPOSE 8000
ENTRYPOINT ["baton"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct"]
