apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [fabricscope.yaml]
images:
  - {name: fabricscope, newName: registry.example.com/fabricscope, newTag: 0.1.0}
# A change to either gives the ConfigMap a new name, which restarts the pod.
configMapGenerator:
  - {name: fabricscope-config, files: [config.yaml]}
  - {name: fabricscope-kafka, literals: ["KAFKA=kafka.kafka.svc:9092"]}
