apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fabricscope
spec:
  replicas: 1  # Each replica would have a volume, and so a store, of its own. See ../kubernetes-workers.
  serviceName: fabricscope
  selector:
    matchLabels: {app.kubernetes.io/name: fabricscope}
  template:
    metadata:
      labels: {app.kubernetes.io/name: fabricscope}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: service
          image: fabricscope
          args:
            - run
            - --kafka=$(KAFKA)
            - --store=/data/store
            - --config=/etc/fabricscope/config.yaml
            - --metrics=0.0.0.0:9464
          envFrom:
            - configMapRef: {name: fabricscope-kafka}
          ports:
            - {name: metrics, containerPort: 9464}
          # None of these fails when Kafka or a receiver is down, which a restart would not mend.
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/fabricscope, readOnly: true}
            - {name: secrets, mountPath: /run/secrets/fabricscope, readOnly: true}

        # In the same pod, since it reads the same volume. On a new volume it restarts until the store has been made.
        - name: dashboard
          image: fabricscope
          args:
            - dashboard
            - --store=/data/store
            - --host=0.0.0.0
            - --port=8501
            - --password-file=/run/secrets/fabricscope/dashboard-password
          ports:
            - {name: dashboard, containerPort: 8501}
          # Every path asks for the password, so these only connect.
          startupProbe:
            tcpSocket: {port: dashboard}
            periodSeconds: 5
            failureThreshold: 24
          readinessProbe:
            tcpSocket: {port: dashboard}
          livenessProbe:
            tcpSocket: {port: dashboard}
            periodSeconds: 20
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: store, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: dashboard-password, mountPath: /run/secrets/fabricscope, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: config
          configMap: {name: fabricscope-config}
        - name: secrets
          secret: {secretName: fabricscope}
        - name: dashboard-password
          secret:
            secretName: fabricscope
            items: [{key: dashboard-password, path: dashboard-password}]
  volumeClaimTemplates:
    - metadata: {name: store}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: fabricscope
  labels: {app.kubernetes.io/name: fabricscope}
spec:
  clusterIP: None
  # Metrics and the dashboard matter most while the other container is unwell.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: fabricscope}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
    - {name: dashboard, port: 8501, targetPort: dashboard}
