# The controller's image: flotil, with the programs that sources need. See docs/guides/install-controller.md.
FROM mambaorg/micromamba:2-debian12-slim AS build
USER root
RUN micromamba create --yes --prefix /opt/flotil --override-channels --channel conda-forge \
        python=3.11 pip git openssh kubernetes-helm kustomize go-sops cosign gnupg
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY src /source/src
RUN /opt/flotil/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[cel,notify,oidc]"

FROM debian:12-slim
# ssh refuses to run as a user who has no entry in /etc/passwd. tini reaps what git leaves behind.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 65532 --user-group --home-dir /tmp --no-create-home flotil
COPY --from=build /opt/flotil /opt/flotil
ENV PATH=/opt/flotil/bin:$PATH HOME=/tmp
USER 65532:65532
EXPOSE 8080
ENTRYPOINT ["tini", "--", "flotil"]
CMD ["controller", "--listen=:8080"]
