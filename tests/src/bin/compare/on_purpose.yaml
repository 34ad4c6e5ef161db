# Where kubelet-rs differs from upstream's kubelet on purpose. docs/differences.md has a row for each entry.
#
# `shows` says how `make compare` may see it. `fact`, `ours` and `upstream` are regular expressions on a fact's path and
# values, and `when` is one on the pod's manifest, the fields of its spec, its steps, and its phase and message on upstream's node.
# With `partsWays`, the pod is compared no further.

- ours: "A restart of the daemon changes no pod: not its readiness, a passed startup probe, or its admission."
  upstream: It forgets probe results, the address of a pod that has ended, and for a while a pending resize. It admits running pods again, and judges ended ones anew, such as by their deadline.
  shows:
    - {fact: ^status.podIP, upstream: absent, when: "RestartKubelet.*upstream's is (Failed|Succeeded)"}
    - {fact: '^status.conditions\[PodResizePending\]$', upstream: absent, when: "RestartKubelet.*upstream's is Pending"}
    - {fact: '^status.conditions\[Initialized\]\.', when: "RestartKubelet while main does not run.*upstream's is Failed"}
    - fact: ^(status.reason|status.message|event Normal DeadlineExceeded)$
      ours: absent
      upstream: ^DeadlineExceeded$|specified deadline$
      when: "activeDeadlineSeconds[^\\n]* while main does not run.*RestartKubelet"
- ours: A deletion acts at once, even during a pull or a `postStart` hook. A shorter grace period brings the kill forward, and cuts `preStop` short.
  upstream: It waits for those, and keeps to the first grace period.
- ours: A pod that admission rejects keeps the `PodScheduled` condition of its binding.
  upstream: It removes the condition.
  shows: [{fact: '^status.conditions\[PodScheduled\]$', upstream: absent, when: "(?s)resourceClaims.*Pod was rejected"}]
- ours: An `httpGet` hook reaches a server that speaks only HTTP/2, as a probe does.
  upstream: The hook fails.
- ours: Disk eviction ranks pods by fresh figures, and never by missing ones.
  upstream: Its figures for volumes are up to a minute old, so it may evict a bystander.
- ours: A pod that waits for a volume sees an edit of the PersistentVolume at the next retry.
  upstream: It keeps to what it first read for at least two minutes.
- ours: A kubeconfig with a token or an exec plugin is used even if `--bootstrap-kubeconfig` is given.
  upstream: It bootstraps again, and exits if that file is gone.
- ours: A stray process in a cgroup below a deleted pod's is killed, and the pod is removed.
  upstream: On cgroup v1 it misses one that is only in the `unified` tree, and the pod stays Terminating.
- ours: Status stays true while a pod terminates.
  upstream: It reports exits once all containers have stopped.
- ours: Probes start [as early as they may](pods.md#timing).
  upstream: Each waits for its next period.
- ours: A pod that waits for a ConfigMap or Secret starts when that appears.
  upstream: It starts at a later retry.
- ours: An edit of a ConfigMap or Secret reaches its file at once.
  upstream: It takes about a minute.
- ours: A broken manifest leaves its static pod running.
  upstream: It may stop the pod.
- ours: Of two manifests for one static pod, the first by name counts, so `etcd.yaml` wins over `etcd.yaml.bak`.
  upstream: The last counts.
- ours: The headers of `staticPodURL` do not follow a redirect to another server.
  upstream: All but a few, such as `Authorization`, do.
- ours: "`idsPerPod` applies, and pods keep their IDs when it changes."
  upstream: 1.34.3 ignores it. It does not start while a pod has a range of another length, so delete such pods before going back.
- ours: Pods that want one image share a pull, and a long one has `PullProgress` events.
  upstream: Each pulls for itself, in silence.
  shows: [{fact: ^event Normal PullProgress}]
- ours: A pod's images are [pulled from its admission on](images.md#early-pulls).
  upstream: Each is pulled when its container is due.
- ours: A kill for want of memory has [an `OOMKilled` event](metrics.md#kills-for-want-of-memory).
  upstream: It shows only in the container's status, and not at all if a child process was killed.
  shows: [{fact: ^event Warning OOMKilled, upstream: absent}]
- ours: A back-off outlives the daemon, in the container annotation `kubelet-rs.backOffSeconds`.
  upstream: A restart of the kubelet ends every back-off.
  shows: [{fact: annotations.kubelet-rs.backOffSeconds$}]
- ours: A sidecar's `hostPort` answers.
  upstream: It is reserved, and not mapped.
  shows: [{fact: '^runtime\[SANDBOX\].port_mappings', when: '"name":"sidecar","ports"'}]
- ours: A claim that a pod names twice is mounted once, and the pod runs.
  upstream: The pod never starts.
  shows: [{fact: ^(status|call), when: '\$CLAIM.*\$CLAIM', partsWays: true}]
- ours: A `FailedMount` event is about one volume, by the pod's name for it, and names the CSI call that failed.
  upstream: It names the PersistentVolume, and for a missing claim all of the pod's volumes.
  shows: [{fact: ^event Warning FailedMount$, ours: cannot read PersistentVolumeClaim|of CSI driver}]
- ours: A pod's cgroup is made with its sandbox, and each of its directories when it is needed.
  upstream: They are made first.
  shows: [{fact: '^(cgroup \./|file /(plugins|volumes)?)$', ours: absent}]
- ours: The directories above a volume, and `vol_data.json`, are closed to other users.
  upstream: Some can be read by all.
  shows:
    - {fact: '^file /(volumes(/[^/]+)?|plugins(/[^/]+)?)?$', ours: ^40750 0:0$, upstream: ^40755 0:0$}
    - {fact: /vol_data.json$, ours: ^100600 0:0$, upstream: ^100644 0:0$}
- ours: A container that is refused for `runAsNonRoot`, or for a target that has never run, has its directories already.
  upstream: They are made after those checks.
  shows: [{fact: '^(file /(containers|etc-hosts)|log /)', upstream: absent, when: '"runAsNonRoot":true|targetContainerName": String'}]
- ours: A container's log is linked in `/var/log/containers` before it starts, so that shippers find the shortest run.
  upstream: It is linked after a start that succeeds.
  shows: [{fact: '^link ', upstream: absent, when: /no/such/program}]
- ours: An HTTP hook asks for no compression, and closes its connection, as a probe does.
  upstream: It asks for gzip, and keeps the connection.
  shows: [{fact: '^request.*\.(accept-encoding|connection)\[0\]$', when: '"lifecycle":.*httpGet'}]
- ours: A missing pull secret is reported when an image is pulled.
  upstream: Before 1.37 it is reported at each sync, also if nothing is pulled.
  shows: [{fact: ^event Warning FailedToRetrieveImagePullSecret$, ours: absent}]
- ours: A variable that is not UTF-8 reaches the runtime, with [a warning](pods.md#environment-variables).
  upstream: 1.34.3 cannot create the container. 1.36 passes the value on with no warning.
- ours: An env file that is a FIFO, or lies on another mount, [is refused](pods.md#files).
  upstream: It waits for the FIFO's writer.
- ours: An image volume is pulled only for a container that mounts it, and [refused](images.md#image-volumes) if containerd is too old for it.
  upstream: Every image volume is pulled at each sync. On containerd 2.1 a `subPath` is ignored, and the whole image is mounted.
- ours: An image whose pull is unfinished, or failed late, [is closed](images.md#pull-records) under all of its names.
  upstream: It is closed only under the name that was pulled, and only until the pull fails.
- ours: An error's cause is in plain words, such as `port "web" not found`.
  upstream: It may be that of a Go function, such as `strconv.Atoi`.
  shows: [{fact: ^event Warning Unhealthy, ours: port .* not found$, upstream: strconv.Atoi}]
- ours: A container's status shows the resources of its spec that are in force.
  upstream: It shows what the runtime reports, which may be the pod's limit, or a value that the kernel has rounded.
  shows: [{fact: '^status\.\w+\[\w+\]\.resources\.(limits|requests)\.(cpu|memory)$', ours: absent, when: 'its spec has[^\n]* resources'}]
- ours: With `OnFailure`, a container that is stopped because its sandbox died is run again, whatever it exits with.
  upstream: If it exits with 0 it stays stopped, and the pod may be called Succeeded with its work not done.
  shows: [{fact: '^status.containerStatuses.*\.state.terminated.reason$', ours: absent, upstream: Completed, when: OnFailure.*KillSandbox, partsWays: true}]
- ours: Status and `downwardAPI` files follow an edit also while a pod waits for its volumes, or after it has ended.
  upstream: They stay as they are until it next syncs the pod.
  shows:
    - {fact: ^status.observedGeneration$, when: "upstream's is Pending", partsWays: true}
    - {fact: downward-api/.* holds$, when: "(Edit|Resize).*upstream's is Pending"}
    - {fact: ^status.*observedGeneration$, when: "upstream's is (Failed|Succeeded)"}
    - {fact: '^status.ephemeralContainerStatuses\[\w+\]$', upstream: absent, when: "upstream's is (Failed|Succeeded)"}
    - {fact: '^status.\w+\[\w+\].image$', when: "Edit[^\\n]*image[^\\n]* while main does not run.*upstream's is (Failed|Succeeded)"}
- ours: Every container keeps its last two runs, with their logs, also through a new sandbox.
  upstream: It may remove the one before the last, and then shows no `lastState`.
  shows: [{fact: '^status.*lastState', upstream: absent}]
- ours: A deleted pod's sandbox, logs, directory and cgroup go with it.
  upstream: Some stay until the next garbage collection.
  shows: [{fact: '^(runtime|log|link|file|cgroup)', ours: absent, when: "upstream's is gone"}]
- ours: A space in a probe's query is encoded.
  upstream: It is sent as it is, which servers refuse.
  shows: [{fact: '^(request|event Warning Unhealthy|status)', when: '/ok\?a=b c', partsWays: true}]
- ours: Devices are allocated just before the sandbox is made. If the plugin is away, the pod waits.
  upstream: They are allocated at admission, and the pod fails with `UnexpectedAdmissionError`.
- ours: A pod that needs the room of one that is still stopping [waits for a while](pods.md#refused-fields).
  upstream: It starts at once if that one was deleted by force, and otherwise may be rejected.
- ours: A device whose plugin has gone, or no longer lists it, has the health `Unknown`.
  upstream: It shows the last health, or `Healthy`.
- ours: An evicted or preempted pod is always Failed.
  upstream: It may be Succeeded if its containers exit with zero.
- ours: A hard eviction threshold kills at once, with no `preStop` hook and no SIGTERM.
  upstream: It gives a second or two.
- ours: Only logind can announce a shutdown.
  upstream: It believes any process on the system bus, and stops all pods.
- ours: The pod resources API has no rate limit, since it answers from memory.
  upstream: It refuses more than 100 calls a second.
- ours: A sidecar stops after a later init container that still runs.
  upstream: It waits only for regular containers and later sidecars.
- ours: A pod that is found on the node, and that no source has, gets its `preStop` hook and its grace period.
  upstream: It gets one second.
- ours: A pod's cgroup has no limit that one of its init containers lacks.
  upstream: If a sidecar before it has one, the pod has one too, and so have its volumes in memory.
  shows:
    - {fact: '^cgroup .*podUID.slice/[^/]+$', ours: ^(-1|max.*|9223372036854771712)$, when: &limited '"name":"sidecar"[^\n]*"limits"[^\n]*"name":"init"'}
    - {fact: '^mount ', ours: ^tmpfs .*size=, upstream: ^tmpfs .*size=, when: *limited}
- ours: A container whose start or `postStart` hook has failed waits with `CrashLoopBackOff`. The cause is in an event.
  upstream: It shows `RunContainerError` or `PostStartHookError` first.
- ours: A kubeconfig that has a token or an exec plugin is used as it is.
  upstream: With a bootstrap kubeconfig, it is replaced by one with a certificate.
- ours: The Node's `kubeletVersion` has build metadata, as in `v1.34.3+rs.0.1.0`, and the Node has [a label](install.md#the-label).
  upstream: It has neither.
- ours: Logs have their own wording, and `--v` turns on debug lines from 4.
  upstream: Each level of `--v` adds lines.
- ours: A rejected pod's status stays its phase, reason and message.
  upstream: An edit of the pod, or a restart of the kubelet, fills in the rest, and a deadline replaces the reason.
  shows:
    - {fact: '^status.(conditions|\w*[cC]ontainerStatuses|hostIP|podIP)', ours: absent, when: "(Edit|Resize|Ephemeral|Restart).*: Pod was rejected"}
    - {fact: ^status.message$, ours: ^Pod was rejected, upstream: specified deadline$, partsWays: true}
- ours: "`RestartAllContainers` leaves the old containers in the runtime, so `lastState` has their real exits and `kubectl logs --previous` works."
  upstream: It removes them, and shows `RestartingAllContainers` with the code 137 for each.
- ours: A `Never` pod that loses its sandbox fails, even if a container's own policy would restart it.
  upstream: It stays Running, with nothing running.
- ours: A container whose own policy is `Never` is not run again after its sandbox is lost.
  upstream: It is, if the pod's policy is not `Never` and it has no init containers.
- ours: A pod's field works whatever its gate's default is in the release, and one that is unknown is named in an event.
  upstream: It ignores both without a word.
- ours: While a resize is pending, a container that has never run shows the resources that it was granted.
  upstream: It shows none.
  shows: [{fact: '^status.\w+\[\w+\]\.(allocatedResources|resources)', upstream: absent, when: Resize}]
- ours: AppArmor is checked before the pod's fit.
  upstream: It is checked after, so a pod with both faults has another reason.
  shows: [{fact: ^status.reason$, ours: ^AppArmor$, upstream: ^(OutOf|Node), partsWays: true}]
- ours: Every back-off has its event.
  upstream: One has none if it ends before the pod's next sync.
  shows: [{fact: ^event Warning BackOff, upstream: absent}]
- ours: After a restart, a staged volume that no pod has published is unstaged, and staged again if it is needed.
  upstream: It is left staged.
  shows: [{fact: '^call\[NodeUnstageVolume\]$', upstream: absent, when: CreateWhileDriverFails.*RestartKubelet}]
- ours: A `Never` pod whose sandbox dies after some of its containers have run fails.
  upstream: It stays Pending if another has never run.
  shows: [{fact: ^status.phase$, ours: Failed, upstream: Pending, when: '"restartPolicy":"Never".*Sandbox', partsWays: true}]
- ours: A critical pod that no preemption could make room for is rejected for what it lacks, as with `OutOfcpu`, unless a static manager refuses it too.
  upstream: It is rejected with `UnexpectedAdmissionError`.
  shows: [{fact: ^status.reason$, ours: ^OutOf, upstream: UnexpectedAdmissionError, when: priorityClassName, partsWays: true}]
- ours: In a `downwardAPI` volume, a limit that a container lacks is the pod's, as it is in a variable.
  upstream: It is all that the node can allocate, even if the pod has a limit.
  shows: [{fact: /amount holds$, when: '"resource":"limits.*its spec has[^\n]* resources'}]
- ours: MemoryQoS's values on a pod's cgroup follow a resize, and are cleared when it is turned off.
  upstream: Up to 1.36 at least, they stay as they were first set.
- ours: "`kubeletCgroups` and `systemCgroups` take no process out of a systemd service."
  upstream: They move it in every hierarchy.
- ours: A resize reaches the pod's cgroup also if the container does not run.
  upstream: The cgroup keeps its old size.
  shows: [{fact: '^cgroup .*podUID.slice/[^/]+$', when: 'Resize[^\n]* while main does not run'}]
- ours: "`PodResizePending` has the pod's present generation, since each edit is judged again."
  upstream: It keeps the generation of the resize.
  shows: [{fact: '^status.conditions\[PodResizePending\].observedGeneration$', when: Resize.*(Edit|Ephemeral)}]
- ours: An ephemeral container does not change who may read the pod's tokens.
  upstream: If it has another user than the rest, the next token can be read by all.
  shows: [{fact: /token$, ours: ^100600, when: AddEphemeralContainer}]
- ours: The `Killing` event names the probe that failed, also if the pod ends with that.
  upstream: It then says only that the container is stopping.
  shows: [{fact: ^event Normal Killing, ours: failed liveness probe$, upstream: Stopping container \w+$, when: '"restartPolicy":"Never".*FailLivenessOnce'}]
- ours: An init container's restart count and logs go on through a new sandbox.
  upstream: They begin again at zero, unless the container starts in the same sync.
  shows:
    - fact: '^(status.initContainerStatuses.*restartCount|runtime\[(init|sidecar)\].*(restartCount|log_path|attempt)|log /(init|sidecar)/.*|link .*_(init|sidecar)-ID.log)$'
      when: (Kill|Stop)Sandbox
- ours: A deleted pod whose volumes cannot be released yet shows its last phase, and keeps its logs.
  upstream: It stays Pending if a container has never run, and its logs go at the next garbage collection.
  shows:
    - {fact: ^status, when: "DeleteWhileDriverFails[^\\n]*\\nupstream's is Pending"}
    - {fact: ^(runtime|log|link), upstream: absent, when: "DeleteWhileDriverFails[^\\n]*\\nupstream's is"}
- ours: A resize of a pod that has ended changes nothing in its status.
  upstream: It may show the new resources.
  shows: [{fact: '^status.\w+\[\w+\]\.(allocatedResources|resources)', when: "Resize[^\\n]* while main does not run.*upstream's is (Failed|Succeeded)"}]
- ours: "`ResizeCompleted` comes once, and has the new resources."
  upstream: It may come too early, with the old ones.
  shows:
    - {fact: ^event Normal ResizeCompleted$, ours: ^Pod, upstream: ' \| '}
    - {fact: ^event Normal ResizeCompleted$, ours: ^Pod, upstream: ^Pod, when: 'Resize[^\n]* while main does not run'}
- ours: Under the systemd driver, a pod's CPU quota is rounded up to a whole percent after a resize too.
  upstream: It is rounded up only at the start.
  shows: [{fact: podUID.slice/cpu.cfs_quota_us$, ours: 000$, upstream: '[1-9]00$', when: Resize}]
- ours: The runtime is given no CPU quota for a container with exclusive CPUs.
  upstream: It is given -1, with which crun 1.21 on cgroup v1 throttles the container to 1% of a CPU.
  shows: [{fact: resources.cpu_quota$, ours: absent, upstream: ^-1$}]
- ours: A volume that cannot be released has `FailedUnmount` events.
  upstream: It is only logged.
  shows: [{fact: ^event Warning FailedUnmount$, upstream: absent, when: DeleteWhileDriverFails}]
- ours: A `downwardAPI` volume shows the resources that were granted.
  upstream: It shows those of the spec, also of a resize that is pending.
  shows: [{fact: /amount holds$, upstream: ^900$, when: Resize}]
