# Two gateways, one prefill worker and two decode workers. docs/deployment.md has the steps.
apiVersion: v1
kind: ConfigMap
metadata:
  name: baton
data:
  baton.yaml: |
    version: 1
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    host: 0.0.0.0
    shutdown_timeout: 120
    weight_cache_size: 0  # A pod has one worker, so there is nobody to share weights with.
    weight_cache_dir: /cache  # Copies of checkpoints there outlast a restart of the container.
---
apiVersion: v1
kind: Service
metadata:
  name: baton
spec:
  selector: {app: baton, role: gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-workers
spec:
  clusterIP: None
  selector: {app: baton}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-prefill
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # The gateways know better than a probe who takes work.
  selector: {app: baton, role: prefill}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: baton-decode
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # The gateways know better than a probe who takes work.
  selector: {app: baton, role: decode}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: baton-prefill
spec:
  serviceName: baton-workers
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: baton, role: prefill}
  template:
    metadata:
      labels: {app: baton, role: prefill}
    spec:
      enableServiceLinks: false  # A service called baton would set BATON_PORT.
      terminationGracePeriodSeconds: 140  # more than shutdown_timeout and any preStop
      securityContext: {runAsNonRoot: true}
      volumes:
        - {name: settings, configMap: {name: baton}}
        - {name: cache, emptyDir: {}}
      containers:
        - name: baton
          image: baton
          imagePullPolicy: IfNotPresent
          args: [worker, --config=/etc/baton/baton.yaml, --role=prefill]
          envFrom:
            - secretRef: {name: baton}
          volumeMounts:
            - {name: settings, mountPath: /etc/baton}
            - {name: cache, mountPath: /cache}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {cpu: "4", memory: 6Gi}
          startupProbe:  # The port opens once the model is downloaded and loaded.
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:  # This is for a frozen process; one with a stuck step exits by itself.
            httpGet: {path: /metrics, port: http}
            periodSeconds: 5
            failureThreshold: 180  # The port is closed while new weights load, for up to load_timeout.
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: baton-decode
spec:
  serviceName: baton-workers
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: baton, role: decode}
  template:
    metadata:
      labels: {app: baton, role: decode}
    spec:
      enableServiceLinks: false  # A service called baton would set BATON_PORT.
      terminationGracePeriodSeconds: 140  # more than shutdown_timeout and any preStop
      securityContext: {runAsNonRoot: true}
      volumes:
        - {name: settings, configMap: {name: baton}}
        - {name: cache, emptyDir: {}}
      containers:
        - name: baton
          image: baton
          imagePullPolicy: IfNotPresent
          args: [worker, --config=/etc/baton/baton.yaml, --role=decode]
          envFrom:
            - secretRef: {name: baton}
          volumeMounts:
            - {name: settings, mountPath: /etc/baton}
            - {name: cache, mountPath: /cache}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {cpu: "4", memory: 6Gi}
          startupProbe:  # The port opens once the model is downloaded and loaded.
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe:  # This is for a frozen process; one with a stuck step exits by itself.
            httpGet: {path: /metrics, port: http}
            periodSeconds: 5
            failureThreshold: 180  # The port is closed while new weights load, for up to load_timeout.
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app: baton, role: gateway}
  template:
    metadata:
      labels: {app: baton, role: gateway}
    spec:
      enableServiceLinks: false  # A service called baton would set BATON_PORT.
      terminationGracePeriodSeconds: 140  # more than shutdown_timeout and any preStop
      securityContext: {runAsNonRoot: true}
      volumes:
        - {name: settings, configMap: {name: baton}}
      containers:
        - name: baton
          image: baton
          imagePullPolicy: IfNotPresent
          args:
            - gateway
            - --config=/etc/baton/baton.yaml
            - --prefill=dns+http://baton-prefill:8000
            - --decode=dns+http://baton-decode:8000
          envFrom:
            - secretRef: {name: baton}
          volumeMounts:
            - {name: settings, mountPath: /etc/baton}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {cpu: "2", memory: 2Gi}
          startupProbe:
            httpGet: {path: /metrics, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:  # Not /health: that fails without workers, which a restart would not mend.
            httpGet: {path: /metrics, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          readinessProbe:  # Not /health: that fails during a pause, which nobody could then lift.
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:  # until the service has stopped sending new requests here
              exec: {command: [sleep, "10"]}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-decode
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: baton, role: decode}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: baton, role: gateway}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-workers
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [baton]}
      - {key: role, operator: In, values: [prefill, decode]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: baton}
