# Build from the repository's root: docker build -f compose/Dockerfile .
FROM python:3.13-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends build-essential
RUN python -m venv /opt/tierline
ENV PATH=/opt/tierline/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src

# A layer of its own, so that a change to Tierline's code does not compile llama.cpp again.
COPY constraints.txt scripts/llama-trim.cmake ./
# Not native: the image may run on another processor than the one that built it.
RUN CMAKE_BUILD_PARALLEL_LEVEL="$(nproc)" \
    CMAKE_ARGS="-DGGML_NATIVE=OFF -DLLAVA_BUILD=OFF -DLLAMA_OPENSSL=OFF \
    -DCMAKE_PROJECT_llama.cpp_INCLUDE=/src/llama-trim.cmake" \
    pip install -c constraints.txt llama-cpp-python

COPY pyproject.toml README.md ./
COPY policies policies
COPY controller controller
COPY workers workers
COPY migrations migrations
RUN pip install -c constraints.txt .

FROM python:3.13-slim-bookworm
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 tzdata \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home tierline \
    && install -d -o tierline -g tierline /cache
COPY --from=build /opt/tierline /opt/tierline
COPY --chmod=644 compose/healthcheck.py /opt/healthcheck.py
ENV PATH=/opt/tierline/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    TIERLINE_CACHE=/cache \
    HF_HOME=/cache/huggingface
# By number, which is how Kubernetes can tell that it is not root.
USER 10001
# Fails the build, and not the first task, if a shared library is missing.
RUN python -c "import llama_cpp"
WORKDIR /project
CMD ["tierline", "--help"]
