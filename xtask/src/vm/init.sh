#!/busybox sh
# The guest's init. It runs a command, and writes the exit status to a file shared with the host.
set -e
/busybox mkdir -p /bin /host /guest /out
/busybox --install -s /bin
export PATH=/bin

# In dependency order. Some kernels have a few of these built in.
for module in virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci \
  netfs fscache 9pnet 9pnet_virtio 9p; do
  if [ -e /modules/$module.ko ]; then insmod /modules/$module.ko; fi
done

. /arguments
userland=$1 shared=$2
shift 2
mount -t 9p -o trans=virtio,version=9p2000.L out /out
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount --bind "/host$userland" /guest
mount --bind "/host$shared" "/guest$shared"
mount -t proc proc /guest/proc
mount -t sysfs sysfs /guest/sys
mount -t cgroup2 cgroup2 /guest/sys/fs/cgroup
# The kernel gives new cgroups the implicit perf_event controller only once another is enabled.
echo +pids > /guest/sys/fs/cgroup/cgroup.subtree_control
mount -t devtmpfs dev /guest/dev
# Scratch files go to /run, because the checkout may lie under /tmp.
mount -t tmpfs scratch /guest/run
ip link set lo up
# RLIMIT_MEMLOCK: the kernel's default since 5.16. On older kernels, a login gets at least as much.
ulimit -l 8192

echo "Linux $(uname -r) on $(uname -m)"
status=0
chroot /guest /usr/bin/env TMPDIR=/run "$@" || status=$?
echo $status > /out/status
poweroff -f
