apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: fabricscope
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: fabricscope}
