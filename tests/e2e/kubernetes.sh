#!/usr/bin/env bash
# kubernetes.sh COMMAND...: run COMMAND beside a real one-node cluster, with KUBECONFIG set.
# Only hostNetwork pods start; there is no DNS and no kube-proxy. localhost/busybox:local is loaded.
. "$(dirname "$0")/sandbox.sh"
S=$SANDBOX
export PATH=$ROOT/.tools/kubernetes/bin:$PATH KUBECONFIG=$S/admin.conf KUBECACHEDIR=$S/cache
export HELM_CACHE_HOME=$S/helm HELM_CONFIG_HOME=$S/helm

# The API server listens on the `kubernetes` Service's own address, so in-cluster clients find it.
NODE_IP=192.0.2.1 API_IP=198.51.100.1
ip addr add $NODE_IP/32 dev lo; ip addr add $API_IP/32 dev lo
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test-apiserver \
  -addext "subjectAltName=IP:$API_IP,DNS:kubernetes.default.svc" -keyout "$S/api.key" -out "$S/api.crt" 2>/dev/null
openssl genrsa -out "$S/sa.key" 2048 2>/dev/null
kubeconfig() { local t; t=$(openssl rand -hex 16); echo "$t,$2,$2,$3" >>"$S/tokens.csv"   # file, user, group
  cat >"$S/$1" <<E
{"apiVersion":"v1","kind":"Config","current-context":"c","contexts":[{"name":"c","context":{"cluster":"c","user":"u"}}],
 "clusters":[{"name":"c","cluster":{"server":"https://$API_IP","certificate-authority":"$S/api.crt"}}],
 "users":[{"name":"u","user":{"token":"$t"}}]}
E
  chmod 600 "$S/$1"; }
kubeconfig admin.conf admin system:masters; kubeconfig kubelet.conf system:node:node1 system:nodes

GATES=--feature-gates=DRAExtendedResource=true   # lets DRA serve nvidia.com/gpu
etcd --data-dir /run/etcd --listen-client-urls http://127.0.0.1:2379 --advertise-client-urls http://127.0.0.1:2379 \
  --listen-peer-urls http://127.0.0.1:2380 >"$S/log/etcd" 2>&1 &
kube-apiserver --etcd-servers=http://127.0.0.1:2379 --bind-address=$API_IP --advertise-address=$API_IP --secure-port=443 \
  --tls-cert-file="$S/api.crt" --tls-private-key-file="$S/api.key" --token-auth-file="$S/tokens.csv" \
  --authorization-mode=Node,RBAC --allow-privileged $GATES --service-cluster-ip-range=198.51.100.0/24 \
  --service-account-issuer=https://kubernetes.default.svc --service-account-key-file="$S/sa.key" \
  --service-account-signing-key-file="$S/sa.key" --kubelet-preferred-address-types=InternalIP >"$S/log/apiserver" 2>&1 &
echo $! >"$S/apiserver.pid"
wait_for 120 kubectl get --raw /readyz; wait_for 60 kubectl get ns default

kube-controller-manager $GATES --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0 \
  --service-account-private-key-file="$S/sa.key" --root-ca-file="$S/api.crt" \
  --flex-volume-plugin-dir="$S/flex" >"$S/log/controller-manager" 2>&1 &
kube-scheduler $GATES --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0 >"$S/log/scheduler" 2>&1 &

# The kubelet insists on six machine-wide sysctls. /proc/sys is read-only here; show it plain files with the
# values it wants, and set protectKernelDefaults so that it would fail rather than write.
for kv in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
          kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  f=/run/sysctl.$(basename "${kv%=*}"); echo "${kv#*=}" >"$f"; mount --bind "$f" "/proc/sys/${kv%=*}"
done
mount --bind /dev/null /dev/kmsg
mount --make-rshared /          # new peer groups: unshare made everything private first, so nothing leaks out
mkdir "$S/cni"   # just enough for the node to be Ready; only hostNetwork pods can start
echo '{"cniVersion":"0.3.1","name":"lo","plugins":[{"type":"loopback"}]}' >"$S/cni/lo.conflist"
cat >"$S/containerd.toml" <<E
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.btrfs",
                  "io.containerd.snapshotter.v1.devmapper", "io.containerd.snapshotter.v1.zfs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:local"
restrict_oom_score_adj = true   # root may lack CAP_SYS_RESOURCE
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
  bin_dir = "/usr/lib/cni"
  conf_dir = "$S/cni"
E
containerd --config "$S/containerd.toml" >"$S/log/containerd" 2>&1 &
wait_for 120 ctr version
b() { buildah --root /run/buildah/root --runroot /run/buildah/run --storage-driver vfs "$@"; }
c=$(b from scratch); m=$(b mount "$c"); mkdir "$m/bin"; cp /bin/busybox "$m/bin/"
for a in $(/bin/busybox --list); do [ "$a" = busybox ] || ln -s busybox "$m/bin/$a"; done
b config --env PATH=/bin --entrypoint '["/bin/sh","-c","trap exit TERM INT; sleep 2147483647 & wait"]' "$c" 2>/dev/null
for i in pause busybox; do
  b commit -q "$c" "docker-archive:$S/$i.tar:localhost/$i:local" >/dev/null
  ctr -n k8s.io images import "$S/$i.tar" >/dev/null
done
mkdir "$S/static-pods"
cat >"$S/kubelet.yaml" <<E
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
cgroupRoot: /                     # the root of our cgroup namespace
protectKernelDefaults: true
makeIPTablesUtilChains: false
oomScoreAdj: 0
failSwapOn: false
resolvConf: ""
volumePluginDir: $S/flex
staticPodPath: $S/static-pods
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 10Mi}
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}   # reachable in this network namespace only
authorization: {mode: AlwaysAllow}
E
kubelet $GATES --config="$S/kubelet.yaml" --kubeconfig="$S/kubelet.conf" --node-ip=$NODE_IP >"$S/log/kubelet" 2>&1 &
echo $! >"$S/kubelet.pid"
wait_for 120 kubectl wait --for=condition=Ready node/node1 --timeout=1s
wait_for 120 kubectl get sa default

"$@" || exit  # not exec: PID 1 must stay to reap
