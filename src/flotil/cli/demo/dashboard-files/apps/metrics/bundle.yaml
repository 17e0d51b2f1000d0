apiVersion: flotil.dev/v1alpha1
kind: Bundle
metadata: {name: metrics}
spec:
  namespace: metrics
  drift: report
  sources:
    - path: manifests.yaml
