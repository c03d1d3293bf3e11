# What alerts.drain needs in order to cordon nodes. Bind it to the account whose token the service has.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fabricscope-cordon
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
