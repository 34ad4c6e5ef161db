# What pods are drawn from. Each entry is laid over a pod, or over one of its containers; lists grow, and an entry that
# contradicts an earlier one, or that the API server refuses, is left out.
#
# `{$one: [...]}` is one of its values. `perBatch` limits an entry that takes what a node has little of.
# $HUB is the address of the server in `endpoint.rs`, and $PORT a number that no other pod has.
# $NAMESPACE also names the CSI driver, and $CLAIM is a bound claim of that driver. $RESOURCE_CLAIM has the requests `first` and `second`.

# Containers
- pod: {spec: {containers: [{name: second}]}}
  weight: 8
- pod: {spec: {initContainers: [{name: init, command: [sh, -c, "true"]}]}}
  weight: 8
- pod: {spec: {initContainers: [{name: sidecar, restartPolicy: Always}]}}
  weight: 8
- pod: {spec: {restartPolicy: {$one: [Never, OnFailure]}}}
  weight: 12
- pod: {spec: {restartPolicy: Never, containers: [{name: job, command: [sh, -c, {$one: ["echo out; exit 0", "echo out; exit 7", "printf why >/dev/termination-log; exit 1"]}]}]}}
  weight: 3
- pod: {spec: {restartPolicy: Never, initContainers: [{name: failing, command: [sh, -c, "echo no; exit 2"]}]}}
- pod: {spec: {restartPolicy: Never, containers: [{name: unrunnable, command: [/no/such/program]}]}}
- pod: {spec: {containers: [{name: unpulled, image: "absent:1", imagePullPolicy: Never}]}}
- pod: {spec: {containers: [{name: misnamed, image: "Not/An Image"}]}}
- container: {imagePullPolicy: Always}
- container: {workingDir: {$one: [/tmp, /new/folder]}}
- container: {stdin: true, stdinOnce: {$one: [true, false]}, tty: {$one: [true, false]}}
- container: {args: {$one: [[a, "b c"], ["$(PLAIN)", "$$(PLAIN)", "$(UNSET)", "$(", "$"], [""], ["$(KUBERNETES_SERVICE_HOST)"]]}}
  weight: 2
- container: {terminationMessagePath: {$one: [/tmp/why, /why]}}
- container: {terminationMessagePolicy: FallbackToLogsOnError}
  weight: 2

# The pod
- pod: {metadata: {labels: {app: web, "example.com/tier": ""}}}
  weight: 3
- pod: {metadata: {annotations: {note: {$one: ["two\nlines", "\"quoted\" é\t\\", "", "<&>\u2028\u0001"]}}}}
  weight: 3
- pod: {metadata: {annotations: {kubernetes.io/ingress-bandwidth: 10M}}}
- pod: {spec: {terminationGracePeriodSeconds: {$one: [1, 5, 600]}}}
- pod: {spec: {activeDeadlineSeconds: 86400}}
- pod: {spec: {priorityClassName: {$one: [system-node-critical, system-cluster-critical]}}}
- pod: {spec: {readinessGates: [{conditionType: example.com/gate}]}}
- pod: {spec: {automountServiceAccountToken: false}}
  weight: 3
- pod: {spec: {enableServiceLinks: false}}
- pod: {spec: {os: {name: {$one: [linux, windows]}}}}
- pod: {spec: {nodeSelector: {kubernetes.io/os: {$one: [linux, plan9]}}}}
- pod: {spec: {affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/arch, operator: {$one: [Exists, Exists, DoesNotExist]}}]}]}}}}}
- pod: {spec: {runtimeClassName: $NAMESPACE}}
- pod: {spec: {imagePullSecrets: [{name: {$one: [absent, secret]}}]}}

# Names and networks
- pod: {spec: {hostname: host}}
- pod: {spec: {subdomain: sub}}
  weight: 2
- pod: {spec: {subdomain: sub, setHostnameAsFQDN: true}}
- pod: {spec: {hostAliases: [{ip: 192.0.2.1, hostnames: [a.test, b.test]}, {ip: "2001:db8::1", hostnames: {$one: [[c.test], []]}}]}}
  weight: 2
- pod: {spec: {hostNetwork: true}}
  weight: 3
- pod: {spec: {hostPID: true}}
- pod: {spec: {hostIPC: true}}
- pod: {spec: {shareProcessNamespace: true}}
- pod: {spec: {dnsPolicy: {$one: [Default, ClusterFirstWithHostNet]}}}
  weight: 2
- pod: {spec: {dnsPolicy: None, dnsConfig: {nameservers: [192.0.2.53]}}}
- pod: {spec: {dnsConfig: {searches: {$one: [[a.test], [cluster.local, b.test.], ["."]]}, options: [{name: ndots, value: "2"}, {name: edns0}]}}}
- pod: {spec: {dnsConfig: {nameservers: [192.0.2.1, 192.0.2.2, 192.0.2.3]}}}
- container: {ports: [{name: web, containerPort: $PORT, protocol: {$one: [TCP, UDP, SCTP]}}]}
- container: {ports: [{containerPort: $PORT, hostPort: $PORT, hostIP: {$one: ["", 127.0.0.1, 0.0.0.0]}, protocol: {$one: [TCP, UDP]}}]}

# Security
- pod: {spec: {securityContext: {runAsUser: {$one: [0, 1000]}}}}
  weight: 2
- pod: {spec: {securityContext: {runAsUser: 1000, runAsGroup: 2000}}}
- pod: {spec: {securityContext: {runAsNonRoot: true}}}
- pod: {spec: {securityContext: {fsGroup: {$one: [0, 3000, 3000]}}}}
  weight: 5
- pod: {spec: {securityContext: {fsGroup: 3000, fsGroupChangePolicy: OnRootMismatch}}}
- pod: {spec: {securityContext: {supplementalGroups: [4000, 4001], supplementalGroupsPolicy: Merge}}}
- pod: {spec: {securityContext: {supplementalGroupsPolicy: Strict}}}
- pod: {spec: {securityContext: {seLinuxOptions: {level: "s0:c1,c2", type: container_t}}}}
- pod: {spec: {securityContext: {seccompProfile: {type: {$one: [RuntimeDefault, Unconfined]}}}}}
- pod: {spec: {securityContext: {appArmorProfile: {type: {$one: [Unconfined, RuntimeDefault]}}}}}
- pod: {spec: {securityContext: {sysctls: [{name: {$one: [net.ipv4.tcp_syncookies, net/ipv4/tcp_syncookies, kernel.shm_rmid_forced, net.core.somaxconn]}, value: "1"}]}}}
- container: {securityContext: {runAsUser: {$one: [0, 1001]}, runAsGroup: {$one: [0, 2001]}}}
- container: {securityContext: {runAsNonRoot: {$one: [true, false]}}}
- container: {securityContext: {privileged: true}}
- container: {securityContext: {readOnlyRootFilesystem: true}}
- container: {securityContext: {allowPrivilegeEscalation: {$one: [true, false]}}}
- container: {securityContext: {capabilities: {add: {$one: [[], [NET_ADMIN], [NET_BIND_SERVICE, SYS_TIME]]}, drop: {$one: [[], [ALL], [NET_RAW]]}}}}
- container: {securityContext: {seLinuxOptions: {user: system_u, role: system_r}}}
- container: {securityContext: {seccompProfile: {$one: [{type: RuntimeDefault}, {type: Unconfined}, {type: Localhost, localhostProfile: allow.json}]}}}
- container: {securityContext: {appArmorProfile: {type: Unconfined}}}
- container: {securityContext: {procMount: Default}}

# Resources
- container: {resources: {requests: {cpu: {$one: [1m, 3m, 10m, "0"]}}}}
  weight: 2
- container: {resources: {requests: {cpu: 2m}, limits: {cpu: {$one: [255m, 500m, "1", "1.5", "64"]}}}}
  weight: 2
- container: {resources: {requests: {memory: {$one: [1Mi, 20M, "1e6", 1500k]}}}}
  weight: 2
- container: {resources: {requests: {memory: 8Mi}, limits: {memory: {$one: [64Mi, 100M, 1Gi, 0.5Gi, "67108865"]}}}}
  weight: 2
- container: {resources: {limits: {ephemeral-storage: 50Mi}}}
- container: {resources: {requests: {cpu: "1000"}}}
- container: {resources: {limits: {example.com/unheard-of: 1}}}
- container: {resources: {limits: {example.com/widget: {$one: [1, 3]}}}}
  perBatch: 1
- pod: {spec: {resourceClaims: [{name: gpu, resourceClaimName: $RESOURCE_CLAIM}]}}
  container: {resources: {claims: [{$one: [{name: gpu}, {name: gpu, request: second}]}]}}
  weight: 3
- container: {resources: {limits: {cpu: 100m, memory: 64Mi}}}
  perBatch: 4
  weight: 3
- container: {resizePolicy: [{resourceName: {$one: [cpu, memory]}, restartPolicy: RestartContainer}]}
# No container has a higher limit: it would fail to start for ever, and the two sides would count its tries apart.
- pod: {spec: {resources: {requests: {cpu: 15m, memory: 30Mi}, limits: {$one: [{cpu: "64"}, {memory: 2Gi}, {cpu: "64", memory: 2Gi}]}}}}
  weight: 2
- pod: {spec: {resources: {requests: {memory: 50Mi}}}}

# The environment
- container: {env: [{name: PLAIN, value: {$one: [text, "", "two\nlines", "a=b é"]}}]}
  weight: 2
- container: {env: [{name: FIRST, value: "$(SECOND)"}, {name: SECOND, value: "$(FIRST)$$(FIRST)$(KUBERNETES_PORT)"}]}
- container: {env: [{name: {$one: [KUBERNETES_SERVICE_HOST, HOSTNAME, "odd name.1", PATH]}, value: "/bin:/usr/bin"}]}
- container: {env: [{name: FIELD, valueFrom: {fieldRef: {fieldPath: {$one: [metadata.name, metadata.namespace, metadata.uid, "metadata.labels['app']", "metadata.annotations['note']", spec.nodeName, spec.serviceAccountName, status.hostIP, status.hostIPs, status.podIP, status.podIPs]}}}}]}
  weight: 4
- container: {env: [{name: CPU, valueFrom: {resourceFieldRef: {resource: {$one: [limits.cpu, requests.cpu]}, divisor: {$one: ["1", 1m]}}}}]}
  weight: 2
- container: {env: [{name: BYTES, valueFrom: {resourceFieldRef: {containerName: {$one: ["", main]}, resource: {$one: [limits.memory, requests.memory, limits.ephemeral-storage, requests.ephemeral-storage]}, divisor: {$one: ["1", 1k, 1Mi]}}}}]}
  weight: 2
- container: {env: [{name: KEY, valueFrom: {configMapKeyRef: {name: {$one: [config, config, absent]}, key: {$one: [plain, plain, binary, absent]}, optional: {$one: [true, true, false]}}}}]}
- container: {env: [{name: SECRET, valueFrom: {secretKeyRef: {name: {$one: [secret, secret, absent]}, key: {$one: [plain, plain, absent]}, optional: {$one: [true, true, false]}}}}]}
- container: {envFrom: [{prefix: {$one: ["", P_]}, configMapRef: {name: {$one: [config, config, absent]}, optional: {$one: [true, false]}}}]}
- container: {envFrom: [{prefix: {$one: ["", S_]}, secretRef: {name: {$one: [secret, secret, absent]}, optional: {$one: [true, false]}}}]}

# Probes and hooks
- container: {readinessProbe: {httpGet: {host: $HUB, port: 8099, path: {$one: [/ok, ok, "/ok?a=b c", "/ok#part", "/o k/é", /redirect, /fail]}}, periodSeconds: 3, timeoutSeconds: 20}}
  weight: 2
- container: {livenessProbe: {httpGet: {host: $HUB, port: 8099, path: /ok, httpHeaders: {$one: [[{name: Host, value: a.test}], [{name: accept, value: ""}], [{name: User-Agent, value: mine}, {name: X-Twice, value: a}, {name: x-twice, value: b}]]}}, periodSeconds: 3, timeoutSeconds: 20}}
- container: {startupProbe: {tcpSocket: {host: $HUB, port: 8099}, periodSeconds: 2, timeoutSeconds: 20}}
- container: {readinessProbe: {exec: {command: {$one: [["true"], ["false"], [sh, -c, "echo $(PLAIN); exit 1"]]}}, periodSeconds: 15, timeoutSeconds: 20}}
- container: {readinessProbe: {tcpSocket: {host: $HUB, port: {$one: [1, absent]}}, periodSeconds: 3, timeoutSeconds: 20}}
- container: {lifecycle: {postStart: {$one: [{exec: {command: ["true"]}}, {sleep: {seconds: 1}}, {httpGet: {host: $HUB, port: 8099, path: /ok}}]}}}
  weight: 2
- container: {lifecycle: {preStop: {$one: [{exec: {command: ["true"]}}, {exec: {command: ["false"]}}, {sleep: {seconds: 0}}, {httpGet: {host: $HUB, port: 8099, path: /fail}}]}}}
  weight: 2

# Volumes. `mount` is laid over the mount that the chosen container gets.
- volume: {emptyDir: {$one: [{}, {sizeLimit: 10Mi}, {medium: Memory}, {medium: Memory, sizeLimit: 8Mi}]}}
  mount: &anyhow {$one: [{}, {}, {readOnly: true}, {subPath: a/b}, {subPathExpr: "x$(KUBERNETES_SERVICE_PORT)"}, {subPathExpr: "$(UNSET)"}, {mountPropagation: HostToContainer}, {readOnly: true, recursiveReadOnly: IfPossible}]}
  weight: 6
- volume: {hostPath: {$one: [{path: /var/tmp}, {path: /var/tmp/, type: Directory}, {path: "/var/tmp/made/$PORT", type: DirectoryOrCreate}, {path: /var/tmp/absent, type: Directory}, {path: /var/tmp, type: File}]}}
  mount: *anyhow
  weight: 2
- volume: {hostPath: {$one: [{path: /etc/hostname, type: File}, {path: "/var/tmp/file-$PORT", type: FileOrCreate}, {path: /dev/null, type: CharDevice}, {path: /run/containerd/containerd.sock, type: Socket}]}}
- volume: {configMap: {name: config, defaultMode: {$one: [420, 256, 511]}}}
  mount: &ofKeys {$one: [{}, {}, {subPath: plain}, {readOnly: false}, {mountPath: /etc/hosts, subPath: plain}]}
  weight: 3
- volume: {configMap: {name: {$one: [config, config, absent]}, optional: {$one: [true, true, false]}, items: [{key: plain, path: deep/er/file, mode: 384}, {key: {$one: [binary, absent]}, path: other}]}}
  weight: 2
- volume: {secret: {secretName: secret, defaultMode: {$one: [420, 288, 0]}}}
  mount: *ofKeys
  weight: 3
- volume: {secret: {secretName: {$one: [secret, absent]}, optional: {$one: [true, true, false]}, items: [{key: {$one: [plain, absent]}, path: ./file}]}}
- volume: {downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}, {path: a/note, mode: 256, fieldRef: {fieldPath: {$one: ["metadata.annotations['note']", metadata.annotations, metadata.uid]}}}]}}
  weight: 3
- volume: {downwardAPI: {items: [{path: amount, resourceFieldRef: {containerName: main, resource: {$one: [limits.cpu, requests.cpu, limits.memory, requests.memory]}}}]}}
  weight: 2
- volume: {projected: {defaultMode: {$one: [420, 256]}, sources: [{configMap: {name: config}}, {secret: {name: {$one: [secret, absent]}, optional: true}}, {serviceAccountToken: {path: token, audience: a, expirationSeconds: 600}}]}}
  weight: 3
- volume: {csi: {driver: $NAMESPACE, readOnly: {$one: [true, false]}, fsType: {$one: ["", ext4]}, volumeAttributes: {a: b}, nodePublishSecretRef: {name: secret}}}
  weight: 2
- volume: {persistentVolumeClaim: {claimName: $CLAIM, readOnly: {$one: [true, false, false]}}}
  mount: *anyhow
  perBatch: 12
  weight: 4
- volume: {persistentVolumeClaim: {claimName: absent}}
- pod: {spec: {volumes: [{name: unused, configMap: {name: absent}}]}}
