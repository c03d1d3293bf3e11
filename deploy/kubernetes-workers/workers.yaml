apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fabricscope
spec:
  replicas: 3  # Those beyond kafka.partitions stand by.
  podManagementPolicy: Parallel
  volumeClaimTemplates: null
  template:
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: fabricscope}
      containers:
        - name: service
          args:
            - run
            - --kafka=$(KAFKA)
            - --store=$(STORE)
            - --worker-id=$(POD)
            - --config=/etc/fabricscope/config.yaml
            - --metrics=0.0.0.0:9464
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          envFrom:
            - configMapRef: {name: fabricscope-kafka}
            - configMapRef: {name: fabricscope-store}
            - secretRef: {name: fabricscope-s3}
        - name: dashboard
          args:
            - dashboard
            - --store=$(STORE)
            - --host=0.0.0.0
            - --port=8501
            - --password-file=/run/secrets/fabricscope/dashboard-password
          envFrom:
            - configMapRef: {name: fabricscope-store}
            - secretRef: {name: fabricscope-s3}
      volumes:
        - {name: store, emptyDir: {}}
