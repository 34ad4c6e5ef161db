// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// The fields of kernel structures that the programs read. The loader relocates their offsets by name (CO-RE).
#pragma once
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct nf_hook_entries {
	__u16 num_hook_entries;
};

struct netns_nf {
	struct nf_hook_entries *hooks_ipv4[5];
	struct nf_hook_entries *hooks_ipv6[5];
};

struct ns_common {
	unsigned int inum;
};

struct list_head {
	struct list_head *next;
	struct list_head *prev;
};

struct net_device {
	struct list_head dev_list;
	unsigned int flags;
};

struct fib_table {
	int tb_num_default;
};

struct netns_ipv4 {
	struct fib_table *fib_main;
};

struct fib6_info;

struct fib6_node {
	struct fib6_info *leaf;
};

struct fib6_table {
	struct fib6_node tb6_root;
};

struct netns_ipv6 {
	struct fib6_info *fib6_null_entry;
	struct fib6_table *fib6_main_tbl;
};

struct net {
	struct list_head dev_base_head;
	struct ns_common ns;
	struct netns_ipv4 ipv4;
	struct netns_ipv6 ipv6;
	struct netns_nf nf;
};

typedef struct {
	struct net *net;
} possible_net_t;

struct sock_common {
	possible_net_t skc_net;
};

struct sock {
	struct sock_common __sk_common;
	__u8 sk_kern_sock : 1;
};

#pragma clang attribute pop

#define NF_INET_LOCAL_OUT 3
#define IFF_UP 0x1
#define IFF_LOOPBACK 0x8
