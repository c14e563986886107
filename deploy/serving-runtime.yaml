# Serves Triton model repositories under KServe. Name your own image, and apply this file in the
# namespace of your InferenceService.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: tensorferry
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - { name: triton, version: "2", autoSelect: false }
    - { name: onnx, version: "1", autoSelect: false }
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: tensorferry:0.1.0
      args:
        - --model-repository=/mnt/models
        - --http-port=8080
        - --grpc-port=9000
        # Together they fit the 30 s that a pod has to stop.
        - --drain-delay-secs=5
        - --exit-timeout-secs=20
      # The server is live from its first moment, however long the models take to load.
      livenessProbe:
        httpGet: { path: /v2/health/live, port: 8080 }
        initialDelaySeconds: 2
        periodSeconds: 10
        timeoutSeconds: 5
      readinessProbe:
        httpGet: { path: /v2/health/ready, port: 8080 }
        periodSeconds: 2
        # A model's is_ready may take 5 s.
        timeoutSeconds: 6
      resources:
        requests: { cpu: "1", memory: 2Gi }
        limits: { cpu: "1", memory: 2Gi }
      securityContext:
        allowPrivilegeEscalation: false
        runAsNonRoot: true
        capabilities: { drop: [ALL] }
