apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
data:
  TIMEOUT: 30s
