# The operator's image:  podman build -t REGISTRY/trainshed:TAG .
FROM docker.io/library/python:3.15-slim AS build
# For pools that grow in a cloud: --build-arg EXTRAS=aws,gcp
ARG EXTRAS=
COPY pyproject.toml README* /source/
COPY src /source/src
RUN python -m venv /opt/trainshed && /opt/trainshed/bin/pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

FROM docker.io/library/python:3.15-slim
COPY --from=build /opt/trainshed /opt/trainshed
ENV PATH=/opt/trainshed/bin:$PATH
USER 65532:65532
EXPOSE 8081 10443
ENTRYPOINT ["trainshed"]
CMD ["operator", "--in-cluster"]
