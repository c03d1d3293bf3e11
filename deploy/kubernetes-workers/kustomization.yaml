# Three workers on one store in S3. Kafka shares the partitions among them, and picks one as the correlator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../kubernetes, budget.yaml]
patches:
  - path: workers.yaml
configMapGenerator:
  # For a server other than AWS, add AWS_ENDPOINT_URL.
  - {name: fabricscope-store, literals: ["STORE=s3://telemetry/fabricscope", "AWS_REGION=us-east-1"]}
