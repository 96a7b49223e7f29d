# Workers on Kubernetes. The secret "andon" holds ANDON_DATABASE_URL and, if you use them,
# ANDON_ALERT_WEBHOOK and ANDON_DEADMAN_URL. Run `andon migrate` before you roll this out.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: andon-worker
spec:
  replicas: 2
  selector:
    matchLabels: {app: andon-worker}
  template:
    metadata:
      labels: {app: andon-worker}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # Longer than --drain, so that the worker has time to hand unfinished jobs back.
      terminationGracePeriodSeconds: 75
      containers:
        - name: worker
          image: your-image
          command: [andon, worker, "tasks:app"]
          args: [--name, $(POD_NAME), --drain, "60", --http, "0.0.0.0:9464"]
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: XDG_STATE_HOME, value: /state}
          envFrom:
            - secretRef: {name: andon}
          ports:
            - {name: http, containerPort: 9464}
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 60
          # Never /healthz here: a restart cures neither blindness nor an outage, and would kill
          # frozen jobs that could have carried on.
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
          # Halts a rollout whose new workers are blind, while the old ones still run.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: state, mountPath: /state}
      volumes:
        # The worker's memory of stops. It outlives a container's restart, but not the pod.
        - {name: state, emptyDir: {}}
