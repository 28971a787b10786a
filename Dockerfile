# Serves an ONNX export, without TensorFlow or Keras. docs/deploying.md has the commands.
FROM python:3.14-slim
WORKDIR /app
COPY requirements-runtime.txt .
RUN pip install --no-cache-dir -r requirements-runtime.txt
COPY keras_fractal keras_fractal
USER nobody
EXPOSE 8501
CMD ["python", "-m", "keras_fractal", "serve", "--model_base_path=/model", "--host=0.0.0.0"]
