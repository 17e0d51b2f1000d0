apiVersion: flotil.dev/v1alpha1
kind: Fleet
metadata: {name: three}
spec:
  clusters: [{name: staging}, {name: production}, {name: edge}]
