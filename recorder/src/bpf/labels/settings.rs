//! Builds the [`LabelSettings`] of an event or of the calls, with the offsets of this kernel.

use anyhow::{Context, Result};
use recorder_common::labels::object::FileLayout;
use recorder_common::labels::{LabelSettings, MemoryLayout, Origin};

use crate::bpf::settings::change_time_offsets;
use crate::host::btf::Btf;
use crate::plan::LabelPlan;

/// `has_arguments` says whether the programs run on a probe, whose arguments they then read.
pub fn label_settings(
    plan: &LabelPlan,
    has_arguments: bool,
    btf: Option<&Btf>,
) -> Result<LabelSettings> {
    let btf =
        btf.context("labels need the kernel's BTF; use a kernel built with CONFIG_DEBUG_INFO_BTF")?;
    let mut settings = LabelSettings {
        count: plan.labels.len() as u64,
        subjects: plan.subjects as u64,
        checks_access: plan.checks_access.into(),
        ..LabelSettings::NOTHING
    };
    for (room, label) in settings.origins.iter_mut().zip(&plan.labels) {
        let origin = match label.origin {
            Origin::Argument if has_arguments => Origin::Argument,
            Origin::Argument if plan.subjects > 0 => Origin::CallArgument,
            Origin::Argument => Origin::Nothing,
            origin => origin,
        };
        *room = origin as u8;
        settings.used |= 1 << origin as u8;
    }
    let undescribed =
        "the kernel's BTF does not describe processes and files as labels need; drop --label";
    settings.memory = memory_layout(btf).context(undescribed)?;
    if plan.has(Origin::Object) {
        settings.files = file_layout(btf).context(undescribed)?;
    }
    Ok(settings)
}

fn memory_layout(btf: &Btf) -> Option<MemoryLayout> {
    let members = ["exec_vm", "start_code", "end_code", "arg_start", "arg_end", "exe_file"];
    let [code_pages, code_start, code_end, arguments_start, arguments_end, program] =
        btf.offsets("mm_struct", members)?;
    let [change_seconds, change_nanoseconds] = change_time_offsets(btf)?;
    Some(MemoryLayout {
        code_pages,
        code_start,
        code_end,
        arguments_start,
        arguments_end,
        program,
        inode: btf.offset("file", "f_inode")?,
        size: btf.offset("inode", "i_size")?,
        change_seconds,
        change_nanoseconds,
    })
}

fn file_layout(btf: &Btf) -> Option<FileLayout> {
    let [descriptors, descriptor_limit] = btf.offsets("fdtable", ["fd", "max_fds"])?;
    let [inode, path, private_data] = btf.offsets("file", ["f_inode", "f_path", "private_data"])?;
    let [mount, directory_entry] = btf.offsets("path", ["mnt", "dentry"])?.map(|it| path + it);
    let [mode, inode_number] = btf.offsets("inode", ["i_mode", "i_ino"])?;
    let [parent, whole_name] = btf.offsets("dentry", ["d_parent", "d_name"])?;
    let [name, name_len] = btf.offsets("qstr", ["name", "len"])?.map(|it| whole_name + it);
    let [visible_part, mount_parent, mount_point] =
        btf.offsets("mount", ["mnt", "mnt_parent", "mnt_mountpoint"])?;
    let [family, peer_port, own_port, peer_ipv4] =
        btf.offsets("sock_common", ["skc_family", "skc_dport", "skc_num", "skc_daddr"])?;
    let [unix_peer, unix_address] = btf.offsets("unix_sock", ["peer", "addr"]).unwrap_or_default();
    let [unix_name_len, unix_name] =
        btf.offsets("unix_address", ["len", "name"]).unwrap_or_default();
    Some(FileLayout {
        files: btf.offset("task_struct", "files")?,
        table: btf.offset("files_struct", "fdt")?,
        descriptors,
        descriptor_limit,
        inode,
        mount,
        directory_entry,
        private_data,
        mode,
        inode_number,
        parent,
        name,
        name_len,
        visible_part,
        mount_root: visible_part + btf.offset("vfsmount", "mnt_root")?,
        mount_parent,
        mount_point,
        sock: btf.offset("socket", "sk")?,
        family,
        peer_port,
        own_port,
        peer_ipv4,
        peer_ipv6: btf.offset("sock_common", "skc_v6_daddr").unwrap_or(0),
        unix_peer,
        unix_address,
        unix_name_len,
        unix_name,
    })
}
