# From the root of the checkout: docker build -f launch/Dockerfile -t IMAGE .
FROM python:3.14-slim
WORKDIR /app
# Only these paths, so that a credential file in the checkout is not copied into the image.
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY jaxrl jaxrl
COPY configs configs
RUN pip install --no-cache-dir uv \
    && uv pip install --system --no-cache -c requirements.lock -e ".[tpu,wandb]"
ENTRYPOINT ["python", "-u", "-m", "jaxrl.train"]
