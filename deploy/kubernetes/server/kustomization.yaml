# What every server's pod has. Name your registry's image here.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - { name: moeroute, newTag: 2.0.0 }
patches:
  - path: pod.yaml
    target: { kind: Deployment|DaemonSet }
