package main

// The CSI driver bind-mounts FOLDER/volumes/HANDLE, where FOLDER is /var/csi/NAME. Tests steer it through FOLDER:
//
//	calls         a line of JSON for each call, written when the call arrives
//	hold-METHOD   while it exists, such calls wait; they then go on even if the kubelet has died
//	held-METHOD   appears when such a call begins to wait
//	fail-METHOD   while it exists, such calls fail; with -HANDLE at its end, only for that volume
//	topology      the value of the node's topology label, NAME/rack
//	full          while it exists, the node has room for 2 volumes and not 7
//	faults        a line for each call that came in an order that CSI forbids

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"net"
	"os"
	"path"
	"strings"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

type driver struct {
	name, folder string
	abilities    NodeCapabilities
	busy         sync.Map
}

func startDriver(name string, abilities []string) net.Listener {
	d := &driver{name: name, folder: "/var/csi/" + name}
	for _, ability := range abilities {
		rpc := &NodeCapabilities_RPC{Type: Ability(Ability_value[ability])}
		d.abilities.Capabilities = append(d.abilities.Capabilities, &NodeCapabilities_Capability{Rpc: rpc})
	}
	check(os.MkdirAll(d.folder+"/published", 0o755))
	serve(d.folder+"/csi.sock", d.handle)
	return serve(kubeletFolder+"/plugins_registry/"+name+"-reg.sock", d.handle)
}

func (d *driver) handle(method string, stream grpc.ServerStream) error {
	switch method {
	case "GetInfo":
		info := &PluginInfo{Type: "CSIPlugin", Name: d.name, Endpoint: d.folder + "/csi.sock"}
		info.SupportedVersions = []string{"1.0.0"}
		return stream.SendMsg(info)
	case "NodeGetInfo":
		info := &NodeInfo{NodeId: "id-of-" + d.name, MaxVolumesPerNode: 7}
		if _, err := os.Stat(d.folder + "/full"); err == nil {
			info.MaxVolumesPerNode = 2
		}
		if rack, err := os.ReadFile(d.folder + "/topology"); err == nil {
			info.AccessibleTopology = &NodeInfo_Topology{Segments: map[string]string{d.name + "/rack": string(rack)}}
		}
		return stream.SendMsg(info)
	case "NodeGetCapabilities":
		return stream.SendMsg(&d.abilities)
	case "NodeGetVolumeStats":
		d.hold(method)
		size, inodes := &VolumeStats_Usage{Available: 700, Total: 1000, Used: 300, Unit: 1}, &VolumeStats_Usage{Total: 9, Unit: 2}
		return stream.SendMsg(&VolumeStats{Usage: []*VolumeStats_Usage{size, inodes}})
	case "NotifyRegistrationStatus":
		return perform(d, method, stream, &RegistrationStatus{}, func(*RegistrationStatus) error { return nil })
	case "NodeExpandVolume":
		return perform(d, method, stream, &Expand{}, func(*Expand) error { return nil })
	case "NodeStageVolume":
		return perform(d, method, stream, &Stage{}, d.stage)
	case "NodePublishVolume":
		return perform(d, method, stream, &Publish{}, d.publish)
	case "NodeUnpublishVolume":
		return perform(d, method, stream, &VolumeAtPath{}, d.unpublish)
	case "NodeUnstageVolume":
		return perform(d, method, stream, &VolumeAtPath{}, d.unstage)
	}
	return status.Error(codes.Unimplemented, method)
}

func perform[R proto.Message](d *driver, method string, stream grpc.ServerStream, request R, act func(R) error) error {
	if err := stream.RecvMsg(request); err != nil {
		return err
	}
	text, err := protojson.Marshal(request)
	check(err)
	d.note("calls", fmt.Sprintf(`{"method": %q, "request": %s}`, method, text))
	handle := ""
	if volume, ok := any(request).(interface{ GetVolumeId() string }); ok {
		handle = volume.GetVolumeId()
		if _, taken := d.busy.LoadOrStore(volume.GetVolumeId(), true); taken {
			return status.Error(codes.Aborted, "an operation on this volume is pending")
		}
		defer d.busy.Delete(volume.GetVolumeId())
	}
	d.hold(method)
	if exists(d.folder+"/fail-"+method) || exists(d.folder+"/fail-"+method+"-"+handle) {
		return status.Error(codes.Internal, "told to fail")
	}
	if err := act(request); err != nil {
		return err
	}
	return stream.SendMsg(&Empty{})
}

func (d *driver) hold(method string) {
	if exists(d.folder + "/hold-" + method) {
		d.note("held-"+method, "")
	}
	for exists(d.folder + "/hold-" + method) {
		time.Sleep(50 * time.Millisecond)
	}
}

func (d *driver) stage(request *Stage) error {
	if request.VolumeCapability.Block != nil {
		return nil
	}
	return bind(d.volume(request.VolumeId), request.StagingTargetPath)
}

func (d *driver) publish(request *Publish) error {
	source := request.StagingTargetPath
	switch {
	case request.VolumeCapability.Block != nil:
		source = request.VolumeContext["device"]
	case source == "":
		source = d.volume(request.VolumeId)
	case !isMounted(source):
		return d.fault("%s was published before it was staged", request.VolumeId)
	}
	if err := bind(source, request.TargetPath); err != nil {
		return err
	}
	return os.WriteFile(d.publication(request.VolumeId, request.TargetPath), nil, 0o600)
}

func (d *driver) unpublish(request *VolumeAtPath) error {
	if err := unmount(request.Path); err != nil {
		return err
	}
	if err := os.Remove(request.Path); err != nil && !os.IsNotExist(err) {
		return err
	}
	return os.RemoveAll(d.publication(request.VolumeId, request.Path))
}

func (d *driver) unstage(request *VolumeAtPath) error {
	publications, err := os.ReadDir(d.folder + "/published")
	check(err)
	for _, publication := range publications {
		if strings.HasPrefix(publication.Name(), fileName(request.VolumeId)+"@") {
			return d.fault("%s was unstaged while it was published", request.VolumeId)
		}
	}
	return unmount(request.Path)
}

func (d *driver) volume(handle string) string {
	folder := d.folder + "/volumes/" + fileName(handle)
	check(os.MkdirAll(folder, 0o755))
	return folder
}

func (d *driver) publication(handle, target string) string {
	return fmt.Sprintf("%s/published/%s@%x", d.folder, fileName(handle), crc32.ChecksumIEEE([]byte(target)))
}

// The handles of in-tree volumes have slashes.
func fileName(handle string) string {
	return strings.ReplaceAll(handle, "/", "_")
}

func (d *driver) fault(format string, handle string) error {
	d.note("faults", fmt.Sprintf(format, handle))
	return status.Errorf(codes.FailedPrecondition, format, handle)
}

func (d *driver) note(name, line string) {
	file, err := os.OpenFile(d.folder+"/"+name, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o600)
	check(err)
	defer file.Close()
	_, err = file.WriteString(line + "\n")
	check(err)
}

// bind makes the mount point but not its parent, which is the kubelet's duty.
func bind(source, target string) error {
	if isMounted(target) {
		return nil
	}
	info, err := os.Stat(source)
	if err == nil && !exists(path.Dir(target)) {
		err = fmt.Errorf("the parent of %s is missing", target)
	} else if err == nil && info.IsDir() {
		err = os.MkdirAll(target, 0o750)
	} else if err == nil {
		err = os.WriteFile(target, nil, 0o600)
	}
	if err != nil {
		return err
	}
	return syscall.Mount(source, target, "", syscall.MS_BIND, "")
}

func unmount(target string) error {
	if !isMounted(target) {
		return nil
	}
	return syscall.Unmount(target, 0)
}

func isMounted(target string) bool {
	table, err := os.ReadFile("/proc/self/mounts")
	check(err)
	return bytes.Contains(table, []byte(" "+strings.ReplaceAll(target, " ", `\040`)+" "))
}

func exists(name string) bool {
	_, err := os.Stat(name)
	return err == nil
}
