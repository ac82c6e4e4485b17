apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [daemonset.yaml]
components: [../server]
replacements:
  - source: { kind: DaemonSet, fieldPath: spec.template.spec.securityContext.runAsUser }
    targets:
      - select: { kind: DaemonSet }
        fieldPaths: ["spec.template.spec.initContainers.0.env.0.value"]
