# From the repository's root: docker build --file deploy/Dockerfile --tag fedkg:0.1.0 .
FROM python:3.11-slim-bookworm AS build
# Where to get torch from. Empty, which pip ignores, means where everything else comes from.
ARG TORCH_INDEX=""
ENV PATH=/opt/fedkg/bin:$PATH PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY requirements.txt .
RUN python -m venv /opt/fedkg \
    && PIP_INDEX_URL="$TORCH_INDEX" pip install --no-cache-dir --constraint requirements.txt --no-deps torch
COPY . .
RUN pip install --no-cache-dir --constraint requirements.txt .

FROM python:3.11-slim-bookworm AS runtime
# LightGBM needs OpenMP. Debian keeps only its newest version, so a pin would soon fail.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --no-log-init --no-create-home --home-dir /tmp --shell /usr/sbin/nologin fedkg \
    && install --directory --owner fedkg --group fedkg --mode 0700 /var/lib/fedkg
COPY --from=build /opt/fedkg /opt/fedkg
ENV PATH=/opt/fedkg/bin:$PATH FEDKG_HOME=/var/lib/fedkg
WORKDIR /var/lib/fedkg
USER 10001:10001
ENTRYPOINT ["fedkg"]
CMD ["--help"]

# The Compose stack's image. A new volume takes its owner from the folder that it is mounted on.
FROM runtime AS trial
USER 0
RUN install --directory --owner fedkg --group fedkg --mode 0700 /mnt/invitations /mnt/fingerprints
COPY deploy/compose/ /opt/trial/
USER 10001:10001

FROM runtime
