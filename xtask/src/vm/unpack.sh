# Makes ./image from the .debs of a kernel, of busybox and, if the guest needs one, of a userland.
kernel=$1 busybox=$2
shift 2
mkdir -p files image/root/modules
dpkg-deb --extract "$kernel" files
dpkg-deb --extract "$busybox" files
mv files/boot/vmlinuz-* image/vmlinuz
find files -type f -path '*/bin/busybox' -exec mv -t image/root {} +
find files -regextype egrep -regex '.*/kernel/(drivers/virtio|net/9p|fs/(9p|netfs|fscache))/.*\.ko(\.xz)?' \
  -exec mv -t image/root/modules {} +
find image -name '*.xz' -exec unxz {} +

[ $# -gt 0 ] || exit 0
mkdir -p image/userland/{usr/{bin,sbin,lib},proc,sys,dev,run,etc}
ln -s usr/{bin,sbin,lib} image/userland
for package; do
  dpkg-deb --fsys-tarfile "$package" | tar -x -C image/userland --keep-directory-symlink
done
echo root:x:0:0::/:/bin/sh > image/userland/etc/passwd
