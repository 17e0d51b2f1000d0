apiVersion: flotil.dev/v1alpha1
kind: Bundle
metadata: {name: metrics}
spec:
  namespace: metrics
  drift: report
  rollout: {onFailure: halt}  # Without the project's stages, drift blocks nothing.
  sources:
    - path: manifests.yaml
