# A daemon on each node, and one more, with no ranks, at which jobs meet. Set `image` to where you pushed yours.
#
#   kubectl apply -f muster.yaml
#   muster keygen cluster.key
#   kubectl -n muster create secret generic cluster-key --from-file=cluster.key
apiVersion: v1
kind: Namespace
metadata:
  name: muster
  labels:
    # For hostPath and hostNetwork. No container is privileged.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: muster, namespace: muster}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: muster, app.kubernetes.io/component: node}
  # A pod that is deleted takes no new jobs until its running ones have ended, so the operator picks the moment.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app.kubernetes.io/name: muster, app.kubernetes.io/component: node}
    spec:
      # Links bypass the overlay network.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      priorityClassName: system-node-critical
      tolerations: [{operator: Exists}]
      automountServiceAccountToken: false
      enableServiceLinks: false
      # 28 days. The daemon stops as soon as the node's last job has ended.
      terminationGracePeriodSeconds: 2419200
      securityContext:
        runAsNonRoot: true
        runAsUser: 7411
        runAsGroup: 7411
        fsGroup: 7411
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes the folder for root, and fsGroup does not apply to a hostPath.
        - name: own-folder
          image: muster:0.1.0
          command: [chown, "7411:7411", /run/muster]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts: [{name: socket, mountPath: /run/muster}]
      containers:
        - name: daemon
          image: muster:0.1.0
          args: [daemon, --key-file, /etc/muster/cluster.key]
          env:
            - name: MUSTER_ADVERTISE
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            # Kubernetes 1.35 and later copy these two labels from the node to the pod. Where they are missing, the
            # location is empty; then run a DaemonSet for each zone, with a nodeSelector and its own MUSTER_LOCATION.
            - name: REGION
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/region']"}}
            - name: ZONE
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}}
            - {name: MUSTER_LOCATION, value: "$(REGION)/$(ZONE)"}
          ports:
            - {name: tcp, containerPort: 7411, protocol: TCP}
            - {name: quic, containerPort: 7411, protocol: UDP}
          startupProbe: {exec: {command: [muster, probe, live]}, periodSeconds: 2, timeoutSeconds: 10, failureThreshold: 30}
          livenessProbe: {exec: {command: [muster, probe, live]}, periodSeconds: 15, timeoutSeconds: 10}
          readinessProbe: {exec: {command: [muster, probe, ready]}, periodSeconds: 10, timeoutSeconds: 10}
          # No limit: a throttled daemon would hold up every job that uses the node.
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/muster}
            - {name: key, mountPath: /etc/muster, readOnly: true}
      volumes:
        - name: socket
          hostPath: {path: /run/muster, type: DirectoryOrCreate}
        - name: key
          secret: {secretName: cluster-key, defaultMode: 0440}
---
# A job's ranks must all name the same daemon before any knows where the others are. No data passes through it.
apiVersion: apps/v1
kind: Deployment
metadata: {name: rendezvous, namespace: muster}
spec:
  # Never two at a time, or a job's ranks could wait at different ones.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: muster, app.kubernetes.io/component: rendezvous}
  template:
    metadata:
      labels: {app.kubernetes.io/name: muster, app.kubernetes.io/component: rendezvous}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # No job runs here, so it stops at once.
      terminationGracePeriodSeconds: 70
      securityContext:
        runAsNonRoot: true
        runAsUser: 7411
        runAsGroup: 7411
        fsGroup: 7411
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: daemon
          image: muster:0.1.0
          args: [daemon, --key-file, /etc/muster/cluster.key]
          env:
            - name: MUSTER_ADVERTISE
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: tcp, containerPort: 7411, protocol: TCP}
            - {name: quic, containerPort: 7411, protocol: UDP}
          startupProbe: {exec: {command: [muster, probe, live]}, periodSeconds: 2, timeoutSeconds: 10, failureThreshold: 30}
          livenessProbe: {exec: {command: [muster, probe, live]}, periodSeconds: 15, timeoutSeconds: 10}
          readinessProbe: {exec: {command: [muster, probe, ready]}, periodSeconds: 10, timeoutSeconds: 10}
          resources:
            requests: {cpu: 50m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /run/muster}
            - {name: key, mountPath: /etc/muster, readOnly: true}
      volumes:
        - name: socket
          emptyDir: {}
        - name: key
          secret: {secretName: cluster-key, defaultMode: 0440}
---
apiVersion: v1
kind: Service
metadata: {name: rendezvous, namespace: muster}
spec:
  # Headless, so that the name gives the address that the daemon advertises.
  clusterIP: None
  selector: {app.kubernetes.io/name: muster, app.kubernetes.io/component: rendezvous}
  ports:
    - {name: tcp, port: 7411, protocol: TCP}
    - {name: quic, port: 7411, protocol: UDP}
