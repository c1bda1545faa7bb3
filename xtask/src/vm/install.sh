# Makes ./image from a fresh installation of Debian, with ./tests.service enabled.
suite=$1 packages=$2 mirror=$3
trap 'rm -rf --one-file-system root' EXIT
mmdebstrap --quiet --variant=apt --include="$packages" \
  --dpkgopt='path-exclude=/usr/share/locale/*' \
  --customize-hook='copy-in tests.service /etc/systemd/system' \
  --customize-hook='chroot "$1" systemctl --quiet enable tests.service' \
  "$suite" root "$mirror"
echo guest > root/etc/hostname
echo '127.0.0.1 localhost guest' > root/etc/hosts
# Mask the serial getty, which would take over the tests' console.
ln -s /dev/null root/etc/systemd/system/serial-getty@.service
mkdir image
cp root/boot/vmlinuz-* image/vmlinuz
cp root/boot/initrd.img-* image/initrd
mkfs.ext4 -q -d root image/root.ext4 1500M
chown -R --reference=. image
