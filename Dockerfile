FROM python:3.13-slim AS build
RUN pip install --no-cache-dir uv==0.13.15
ENV UV_COMPILE_BYTECODE=1 UV_LINK_MODE=copy UV_PYTHON_DOWNLOADS=never
WORKDIR /app

# Dependencies first, so that a change to the code reuses this layer.
COPY pyproject.toml uv.lock ./
RUN uv sync --locked --no-dev --no-install-project

COPY README.md ./
COPY migrations migrations
COPY service service
# The sandbox, the demo and the local servers stay out of production.
RUN rm -r service/paidup/devtools
RUN uv sync --locked --no-dev --no-editable


FROM python:3.13-slim
ENV PATH=/app/.venv/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /app
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin paidup

# Owned by root, so the service cannot change its own code.
COPY --from=build /app/.venv .venv
COPY scripts/wallet-recovery-collect scripts/

USER 10001:10001
EXPOSE 8080 50051
CMD ["paidup", "serve"]
