// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
// Socket-level load balancing: replaces the Service address in a TCP connect() with a backend's address.
// This is only a fast path. If a lookup or a check fails, the address is unchanged and nftables translates the packets.
#include <linux/bpf.h>
#include <linux/in.h>
#include <stdbool.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "kernel.h"

// The return value that lets the system call continue.
#define ALLOW 1

// The kernel allows only GPL-compatible programs to read its structures.
char LICENSE[] SEC("license") = "GPL";

// The inode number of the node's network namespace.
volatile const __u32 node_namespace;

// The layouts below are repeated in src/layout.rs. Addresses and ports are in network order; IPv4 is v4-mapped.
struct address {
	__u32 ip[4];
	__u32 port;
};

// The backends of one frontend. They are in the map `backends` under the keys {id, 0} to {id, size - 1}.
struct backend_set {
	__u32 id;
	__u32 size;
	__u32 is_round_robin; // or else random
	__u32 next_index;
	struct bpf_spin_lock lock;
};

struct backend_key {
	__u32 set_id;
	__u32 index;
};

// Records a translation, so that getpeername() can return the frontend that the application asked for.
struct reverse_nat {
	struct address frontend;
	struct address backend;
};

struct reverse_nat_slot {
	__u64 cookie; // of the socket that owns the slot, or zero if it is free
	struct reverse_nat entry;
	struct bpf_spin_lock lock;
};

#define REVERSE_NAT_SLOTS 8192
#define MAX_NODE_ADDRESSES 16384
#define MAX_POD_NAMESPACES 4096
#define MAX_PORTS 65536
// Each tunnel module puts an interface into every namespace, so a pod with one network may have a dozen.
#define MAX_POD_INTERFACES 16

#define MAP(name, kind, key_type, value_type, entries) \
	struct {                                       \
		__uint(type, kind);                    \
		__uint(map_flags, BPF_F_NO_PREALLOC);  \
		__uint(max_entries, entries);          \
		__type(key, key_type);                 \
		__type(value, value_type);             \
	} name SEC(".maps")

MAP(frontends, BPF_MAP_TYPE_HASH, struct address, struct backend_set, 1); // sized by the loader
MAP(backends, BPF_MAP_TYPE_HASH, struct backend_key, struct address, 1);  // sized by the loader
// Maps a node port on 127.0.0.1 to an address of its Service that the packet rules translate.
MAP(localhost_ports, BPF_MAP_TYPE_HASH, struct address, struct address, MAX_PORTS);
MAP(node_addresses, BPF_MAP_TYPE_HASH, struct address, __u8, MAX_NODE_ADDRESSES);
// Maps a network namespace's inode number to its cookie, which is zero until the namespace's first connection.
MAP(pod_namespaces, BPF_MAP_TYPE_HASH, __u32, __u64, MAX_POD_NAMESPACES);

// Each holds the program that balances cluster IPs. Only the daemon has them open, and the kernel empties an array of
// programs when its last descriptor closes. So balancing stops with the daemon, however it ends, and never uses stale maps.
#define BALANCER(name)                                 \
	struct {                                       \
		__uint(type, BPF_MAP_TYPE_PROG_ARRAY); \
		__uint(max_entries, 1);                \
		__type(key, __u32);                    \
		__type(value, __u32);                  \
	} name SEC(".maps")

BALANCER(balancer4);
BALANCER(balancer6);

// The two reverse NAT maps are pinned and reused by the next release, so that getpeername() stays right across an
// upgrade. Their names and layouts are therefore stored state: a new layout needs a new name.

// Reverse NAT slots, indexed by the socket's cookie modulo their number.
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(max_entries, REVERSE_NAT_SLOTS);
	__type(key, __u32);
	__type(value, struct reverse_nat_slot);
} seats_v1 SEC(".maps");
// Reverse NAT entries of sockets whose slot is taken. Socket storage has no size limit, but is much slower to add to.
MAP(detours_v1, BPF_MAP_TYPE_SK_STORAGE, int, struct reverse_nat, 0);

static __always_inline struct address address4(struct bpf_sock_addr *ctx)
{
	return (struct address){{0, 0, bpf_htonl(0xffff), ctx->user_ip4}, ctx->user_port};
}

static __always_inline struct address address6(struct bpf_sock_addr *ctx)
{
	return (struct address){{ctx->user_ip6[0], ctx->user_ip6[1], ctx->user_ip6[2], ctx->user_ip6[3]}, ctx->user_port};
}

static __always_inline void set_address4(struct bpf_sock_addr *ctx, const struct address *address)
{
	ctx->user_ip4 = address->ip[3];
	ctx->user_port = address->port;
}

static __always_inline void set_address6(struct bpf_sock_addr *ctx, const struct address *address)
{
	ctx->user_ip6[0] = address->ip[0];
	ctx->user_ip6[1] = address->ip[1];
	ctx->user_ip6[2] = address->ip[2];
	ctx->user_ip6[3] = address->ip[3];
	ctx->user_port = address->port;
}

static __always_inline bool is_ipv4(const struct address *address)
{
	return !address->ip[0] && !address->ip[1] && address->ip[2] == bpf_htonl(0xffff);
}

static __always_inline bool is_loopback(const struct address *address)
{
	return is_ipv4(address) && address->ip[3] == bpf_htonl(INADDR_LOOPBACK);
}

// The application has set a source address, a device or a mark. The route that this selects may not reach the backend.
static __always_inline bool has_source_or_route(struct bpf_sock *socket)
{
	return socket->src_ip4 || socket->bound_dev_if || socket->mark;
}

static __always_inline bool is_pod_namespace(struct bpf_sock_addr *ctx, __u32 inode)
{
	__u64 *recorded = bpf_map_lookup_elem(&pod_namespaces, &inode);
	if (!recorded)
		return false;
	// A new namespace can reuse an inode number before the daemon has noticed. Cookies are never reused, so compare the
	// cookie too.
	__u64 cookie = bpf_get_netns_cookie(ctx);
	if (!*recorded)
		*recorded = cookie;
	return *recorded == cookie;
}

// The socket's network namespace, or null if the socket must be left alone.
static __always_inline struct net *namespace_of_plain_socket(struct bpf_sock_addr *ctx)
{
	struct bpf_sock *socket = ctx->sk;
	if (has_source_or_route(socket))
		return 0;
	// An in-kernel client, such as NFS, may store the backend's address and reconnect to it after the backend has gone.
	struct sock *sock = (struct sock *)bpf_skc_to_tcp_sock(socket);
	if (!sock || BPF_CORE_READ_BITFIELD(sock, sk_kern_sock))
		return 0;
	return sock->__sk_common.skc_net.net;
}

// Whether just one interface besides loopback is up.
static __always_inline bool has_one_interface(struct net *net)
{
	struct list_head *link = BPF_CORE_READ(net, dev_base_head.next);
	struct list_head *last = BPF_CORE_READ(net, dev_base_head.prev);
	int up = 0;
	for (int seen = 0; seen < MAX_POD_INTERFACES; seen++) {
		struct net_device *device = (void *)link - bpf_core_field_offset(struct net_device, dev_list);
		if ((BPF_CORE_READ(device, flags) & (IFF_UP | IFF_LOOPBACK)) == IFF_UP)
			up++;
		if (link == last)
			return up == 1;
		link = BPF_CORE_READ(link, next);
	}
	return false;
}

// A kernel without policy routing has no `fib_main`, and one without IPv6 no `ipv6`.
static __always_inline bool has_default_route(struct net *net, const struct address *address)
{
	if (is_ipv4(address))
		return bpf_core_field_exists(net->ipv4.fib_main) && BPF_CORE_READ(net, ipv4.fib_main, tb_num_default) > 0;
	if (!bpf_core_field_exists(net->ipv6.fib6_main_tbl))
		return false;
	// The root of the tree stands for ::/0.
	return BPF_CORE_READ(net, ipv6.fib6_main_tbl, tb6_root.leaf) != BPF_CORE_READ(net, ipv6.fib6_null_entry);
}

static __always_inline bool may_balance(struct bpf_sock_addr *ctx, const struct address *frontend)
{
	struct net *net = namespace_of_plain_socket(ctx);
	if (!net)
		return false;
	__u32 inode = net->ns.inum;
	struct address ip = *frontend;
	ip.port = 0;
	if (bpf_map_lookup_elem(&node_addresses, &ip))
		return false;
	if (inode == node_namespace)
		return true;
	if (!is_pod_namespace(ctx, inode))
		return false;
	// If the pod has netfilter output rules, such as a service mesh's, they must see the Service's address.
	void *hooks4 = net->nf.hooks_ipv4[NF_INET_LOCAL_OUT];
	void *hooks6 = bpf_core_field_exists(net->nf.hooks_ipv6) ? net->nf.hooks_ipv6[NF_INET_LOCAL_OUT] : 0;
	barrier_var(hooks4);
	barrier_var(hooks6);
	if (is_ipv4(frontend) ? hooks4 : hooks6)
		return false;
	// With a second network or a VPN, the pod's route to the backend may differ from its route to the Service.
	// With no default route, it may have none to the backend.
	return has_one_interface(net) && has_default_route(net, frontend);
}

static __always_inline struct reverse_nat_slot *slot_for(__u64 cookie)
{
	__u32 index = cookie % REVERSE_NAT_SLOTS;
	return bpf_map_lookup_elem(&seats_v1, &index);
}

static __always_inline bool claim_slot(struct reverse_nat_slot *slot, __u64 cookie)
{
	bpf_spin_lock(&slot->lock);
	if (!slot->cookie)
		slot->cookie = cookie;
	bpf_spin_unlock(&slot->lock);
	return slot->cookie == cookie;
}

static __always_inline bool save_reverse_nat(struct bpf_sock_addr *ctx, const struct reverse_nat *entry)
{
	__u64 cookie = bpf_get_socket_cookie(ctx);
	struct reverse_nat_slot *slot = slot_for(cookie);
	if (slot && claim_slot(slot, cookie)) {
		slot->entry = *entry;
		return true;
	}
	struct reverse_nat *stored = bpf_sk_storage_get(&detours_v1, ctx->sk, 0, BPF_SK_STORAGE_GET_F_CREATE);
	if (stored)
		*stored = *entry;
	return stored;
}

static __always_inline __u32 select_index(struct backend_set *set)
{
	if (!set->is_round_robin)
		return bpf_get_prandom_u32() % set->size;
	bpf_spin_lock(&set->lock);
	__u32 index = set->next_index;
	set->next_index = (index + 1) % set->size;
	bpf_spin_unlock(&set->lock);
	return index;
}

static __always_inline bool select_backend(struct bpf_sock_addr *ctx, struct reverse_nat *entry)
{
	struct backend_set *set = bpf_map_lookup_elem(&frontends, &entry->frontend);
	if (!set || !may_balance(ctx, &entry->frontend))
		return false;
	struct backend_key key = {set->id, select_index(set)};
	struct address *backend = bpf_map_lookup_elem(&backends, &key);
	if (!backend)
		return false;
	entry->backend = *backend;
	return save_reverse_nat(ctx, entry);
}

// This chooses no backend, so it stays right while no daemon runs. Only the node has node ports on loopback.
static __always_inline bool redirect_localhost(struct bpf_sock_addr *ctx, struct reverse_nat *entry)
{
	struct address *target = bpf_map_lookup_elem(&localhost_ports, &entry->frontend);
	if (!target)
		return false;
	struct net *net = namespace_of_plain_socket(ctx);
	if (!net || net->ns.inum != node_namespace)
		return false;
	entry->backend = *target;
	return save_reverse_nat(ctx, entry);
}

// An entry is stale if its connect() failed and the socket was then connected elsewhere, so compare the actual peer.
static __always_inline bool has_backend(const struct reverse_nat *entry, const struct address *peer)
{
	if (!entry || entry->backend.port != peer->port)
		return false;
	for (int word = 0; word < 4; word++)
		if (entry->backend.ip[word] != peer->ip[word])
			return false;
	return true;
}

static __always_inline const struct address *lookup_reverse_nat(struct bpf_sock_addr *ctx, struct address peer)
{
	__u64 cookie = bpf_get_socket_cookie(ctx);
	struct reverse_nat_slot *slot = slot_for(cookie);
	if (slot && slot->cookie == cookie && has_backend(&slot->entry, &peer))
		return &slot->entry.frontend;
	struct reverse_nat *entry = bpf_sk_storage_get(&detours_v1, ctx->sk, 0, 0);
	return has_backend(entry, &peer) ? &entry->frontend : 0;
}

SEC("cgroup/connect4")
int connect4(struct bpf_sock_addr *ctx)
{
	if (ctx->protocol != IPPROTO_TCP)
		return ALLOW;
	struct reverse_nat entry = {.frontend = address4(ctx)};
	if (!is_loopback(&entry.frontend))
		bpf_tail_call(ctx, &balancer4, 0);
	else if (redirect_localhost(ctx, &entry))
		set_address4(ctx, &entry.backend);
	return ALLOW;
}

SEC("cgroup/connect6")
int connect6(struct bpf_sock_addr *ctx)
{
	if (ctx->protocol != IPPROTO_TCP)
		return ALLOW;
	struct reverse_nat entry = {.frontend = address6(ctx)};
	if (!is_loopback(&entry.frontend))
		bpf_tail_call(ctx, &balancer6, 0);
	else if (redirect_localhost(ctx, &entry))
		set_address6(ctx, &entry.backend);
	return ALLOW;
}

SEC("cgroup/connect4")
int balance4(struct bpf_sock_addr *ctx)
{
	struct reverse_nat entry = {.frontend = address4(ctx)};
	if (select_backend(ctx, &entry))
		set_address4(ctx, &entry.backend);
	return ALLOW;
}

SEC("cgroup/connect6")
int balance6(struct bpf_sock_addr *ctx)
{
	struct reverse_nat entry = {.frontend = address6(ctx)};
	if (select_backend(ctx, &entry))
		set_address6(ctx, &entry.backend);
	return ALLOW;
}

SEC("cgroup/sock_release")
int release(struct bpf_sock *socket)
{
	if (socket->protocol != IPPROTO_TCP)
		return ALLOW;
	__u64 cookie = bpf_get_socket_cookie(socket);
	struct reverse_nat_slot *slot = slot_for(cookie);
	if (slot && slot->cookie == cookie)
		slot->cookie = 0;
	return ALLOW;
}

SEC("cgroup/getpeername4")
int getpeername4(struct bpf_sock_addr *ctx)
{
	const struct address *frontend = lookup_reverse_nat(ctx, address4(ctx));
	if (frontend)
		set_address4(ctx, frontend);
	return ALLOW;
}

SEC("cgroup/getpeername6")
int getpeername6(struct bpf_sock_addr *ctx)
{
	const struct address *frontend = lookup_reverse_nat(ctx, address6(ctx));
	if (frontend)
		set_address6(ctx, frontend);
	return ALLOW;
}
