# Any glibc image with Python 3.11 or later and its venv module, and either apt or gcc and binutils.
# It needs no CUDA: the NVIDIA runtime injects the driver's library, which does not load under musl.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# For the native tracer, which `run --copy-probe` hands to jobs.
RUN command -v gcc || (apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev)
COPY . /src
RUN python3 -m venv /opt/gpumem-exporter \
 && /opt/gpumem-exporter/bin/pip install --no-cache-dir /src \
 && ls /opt/gpumem-exporter/lib/*/site-packages/gpumem_exporter/probe/native/lib/*.so \
 && /opt/gpumem-exporter/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
LABEL org.opencontainers.image.title="gpumem-exporter" \
      org.opencontainers.image.description="Prometheus exporter that says who holds a GPU's memory"
# addr2line and nm name a native leak's site.
RUN command -v addr2line || (apt-get update \
 && apt-get install --yes --no-install-recommends binutils && rm -rf /var/lib/apt/lists/*)
COPY --from=build /opt/gpumem-exporter /opt/gpumem-exporter
ENV PATH=/opt/gpumem-exporter/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=utility \
    STATE_DIRECTORY=/var/lib/gpumem-exporter
# Python's images carry no bytecode, and a read-only container would compile at every start.
# Importing writes it for just the standard modules in use.
RUN cd / && for module in commands.serve commands.who sources.nvml.worker \
      sources.kubernetes.pod_resources web.security; do \
      python -c "import gpumem_exporter.$module" || exit; \
    done
# A new volume takes this owner, so the history can be saved in a read-only container.
RUN mkdir -m 700 $STATE_DIRECTORY && chown 65534:65534 $STATE_DIRECTORY
VOLUME $STATE_DIRECTORY
USER 65534:65534
EXPOSE 19835
ENTRYPOINT ["gpumem-exporter"]
