"""Put Kubernetes manifests on clusters, and remove exactly what was put there."""
