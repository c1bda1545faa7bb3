# Makes ./image from a kernel package, busybox's package and patterns for further modules.
kernel=$1 busybox=$2
shift 2
mkdir -p files image/root/modules
dpkg-deb --fsys-tarfile "$kernel" | tar -x -C files --wildcards './boot/vmlinuz-*' \
  '*/kernel/drivers/virtio' '*/kernel/net/9p' '*/kernel/fs/9p' '*/kernel/fs/netfs' "$@"
dpkg-deb --extract "$busybox" files
mv files/boot/vmlinuz-* image/vmlinuz
find files -type f -path '*/bin/busybox' -exec mv -t image/root {} +
find files -name '*.ko*' -exec mv -t image/root/modules {} +
find image -name '*.xz' -exec image/root/busybox unxz {} +
