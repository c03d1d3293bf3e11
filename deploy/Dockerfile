# From the repository's root: docker build -f deploy/Dockerfile -t fabricscope:0.1.0 .
FROM python:3.11-slim AS build
COPY . /src
RUN python -m venv /opt/fabricscope \
    && /opt/fabricscope/bin/pip install --no-cache-dir --constraint /src/constraints.txt /src

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group --no-create-home fabricscope \
    && install -d -o fabricscope -g fabricscope /data
COPY --from=build /opt/fabricscope /opt/fabricscope
# Only /data and /tmp are written to, so the root file system can be read-only.
ENV PATH=/opt/fabricscope/bin:$PATH HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba PYTHONUNBUFFERED=1
USER 10001:10001
WORKDIR /data
EXPOSE 8501 9464
ENTRYPOINT ["fabricscope"]
CMD ["--help"]
