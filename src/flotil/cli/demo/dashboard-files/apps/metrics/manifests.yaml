apiVersion: v1
kind: ConfigMap
metadata:
  name: metrics
data:
  environment: ${ENV}
  retention: 30d
