apiVersion: flotil.dev/v1alpha1
kind: Bundle
metadata: {name: NAME}
spec:
  namespace: NAME
  createNamespace: true
  clusters: {names: [staging, production, edge]}
  sources:
    - helm: {repo: "http://HOST/charts", chart: service, version: 2.x}
    - git: {url: "http://HOST/settings/.git"}
