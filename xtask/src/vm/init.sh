#!/busybox sh
# The guest's first process. It reports its command's exit status on the second serial port.
set -e
/busybox mkdir -p /bin /host
/busybox --install -s /bin
export PATH=/bin

# In dependency order. Some kernels have a few of these built in.
for module in virtio_ring virtio virtio_pci_legacy_dev virtio_pci_modern_dev virtio_pci \
  netfs fscache 9pnet 9pnet_virtio 9p; do
  if [ -e /modules/$module.ko ]; then insmod /modules/$module.ko; fi
done

mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
# The kernel gives new cgroups the implicit perf_event controller only once another is enabled.
echo +pids > /host/sys/fs/cgroup/cgroup.subtree_control
mount -t devtmpfs dev /host/dev
# Scratch files go to /run, because the checkout may lie under /tmp.
mount -t tmpfs scratch /host/run
# The upstream default. Debian's forbids all unprivileged profiling.
echo 2 > /host/proc/sys/kernel/perf_event_paranoid

echo "Linux $(uname -r)"
. /arguments
status=0
chroot /host /usr/bin/env TMPDIR=/run "$@" || status=$?
echo $status > /host/dev/ttyS1
poweroff -f
