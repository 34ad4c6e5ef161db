package main

// The device plugin offers the devices a, b and c, and prefers the last ones. A device is unhealthy while the file
// sick-ID exists beside the plugin's socket. It prints the devices of each Allocate and PreStartContainer,
// and why it was not registered. Calls fail while the file fail-METHOD exists there.
// The file numa/ID there holds the NUMA node of a device.

import (
	"context"
	"fmt"
	"net"
	"os"
	"path"
	"sort"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

const deviceFolder = kubeletFolder + "/device-plugins/"

// runDevicePlugin registers again whenever a kubelet that starts has removed the plugin's socket.
func runDevicePlugin(resource string) {
	socket := path.Base(resource) + os.Getenv("COPY") + ".sock"
	request := &DeviceRegistration{Version: "v1beta1", Endpoint: socket, ResourceName: resource}
	for registered := false; ; time.Sleep(100 * time.Millisecond) {
		if _, err := os.Stat(deviceFolder + socket); err != nil || !registered {
			serve(deviceFolder+socket, answerForDevices).(*net.UnixListener).SetUnlinkOnClose(false)
			err := call(deviceFolder+"kubelet.sock", "/v1beta1.Registration/Register", request, &Empty{})
			if registered = err == nil; !registered {
				fmt.Println(err)
			}
		}
	}
}

func answerForDevices(method string, stream grpc.ServerStream) error {
	if exists(deviceFolder + "fail-" + method) {
		return fmt.Errorf("told to fail")
	}
	switch method {
	case "GetDevicePluginOptions":
		return stream.SendMsg(&DeviceOptions{PreStartRequired: true, GetPreferredAllocationAvailable: true})
	case "ListAndWatch":
		return listDevices(stream)
	case "PreStartContainer":
		request := &DeviceIds_Container{}
		check(stream.RecvMsg(request))
		sort.Strings(request.Ids)
		fmt.Println(method, request.Ids)
		return stream.SendMsg(&Empty{})
	}
	request := &DeviceIds{}
	check(stream.RecvMsg(request))
	wanted := request.Containers[0]
	sort.Strings(wanted.Ids)
	if method == "GetPreferredAllocation" {
		wanted.Ids = wanted.Ids[len(wanted.Ids)-int(wanted.AllocationSize):]
		return stream.SendMsg(request)
	}
	fmt.Println(method, wanted.Ids)
	return stream.SendMsg(&DeviceAllocation{Containers: []*DeviceAllocation_Container{{
		Envs:       map[string]string{"WIDGETS": strings.Join(wanted.Ids, "")},
		Mounts:     []*DeviceAllocation_Path{{ContainerPath: "/widget-library", HostPath: "/etc/hostname"}},
		Devices:    []*DeviceAllocation_Device{{ContainerPath: "/dev/widget", HostPath: "/dev/zero", Permissions: "rwm"}},
		CdiDevices: []*DeviceAllocation_Cdi{{Name: "example.com/widget=any"}},
	}}})
}

func listDevices(stream grpc.ServerStream) error {
	for sent := (&Devices{}); stream.Context().Err() == nil; time.Sleep(100 * time.Millisecond) {
		list := &Devices{}
		for _, id := range []string{"a", "b", "c"} {
			health := "Healthy"
			if _, err := os.Stat(deviceFolder + "sick-" + id); err == nil {
				health = "Unhealthy"
			}
			device := &Devices_Device{Id: id, Health: health}
			if node, err := os.ReadFile(deviceFolder + "numa/" + id); err == nil {
				device.Topology = &NumaNodes{Nodes: []*NumaNodes_Node{{Id: int64(node[0] - '0')}}}
			}
			list.Devices = append(list.Devices, device)
		}
		if !proto.Equal(list, sent) && stream.SendMsg(list) == nil {
			sent = list
		}
	}
	return nil
}

func printHolders(version string) {
	answer := &PodResources{}
	check(call(podResourcesSocket, "/"+version+".PodResourcesLister/List", &Empty{}, answer))
	for _, pod := range answer.Pods {
		for _, container := range pod.Containers {
			for _, devices := range container.Devices {
				fmt.Println(pod.Name, container.Name, devices.ResourceName, devices.DeviceIds)
			}
		}
	}
}

// printPods prints the containers of each pod, or why the kubelet will not tell.
func printPods(namespace string, names []string) {
	for _, name := range names {
		request, answer := &PodName{Name: name, Namespace: namespace}, &OnePodResources{}
		if err := call(podResourcesSocket, "/v1.PodResourcesLister/Get", request, answer); err != nil {
			fmt.Println(status.Convert(err).Message())
			continue
		}
		for _, container := range answer.Pod.Containers {
			fmt.Println(answer.Pod.Name, container.Name)
		}
	}
}

// printPinned prints the CPUs and the ordinary memory that can be given out, and who has them.
func printPinned() {
	allocatable, answer := &AllocatableResources{}, &PodResources{}
	check(call(podResourcesSocket, "/v1.PodResourcesLister/GetAllocatableResources", &Empty{}, allocatable))
	for _, block := range allocatable.Memory {
		if node := block.Topology.Nodes[0].Id; block.MemoryType == "memory" && node == 0 {
			fmt.Println("allocatable", allocatable.CpuIds, block.MemoryType, "on", node)
		}
	}
	check(call(podResourcesSocket, "/v1.PodResourcesLister/List", &Empty{}, answer))
	for _, pod := range answer.Pods {
		for _, container := range pod.Containers {
			for _, block := range container.Memory {
				fmt.Println(pod.Name, container.Name, container.CpuIds, block.MemoryType, block.Size, "on", block.Topology.Nodes[0].Id)
			}
		}
	}
}

// call dials as most plugins do. That makes the socket's path the `:authority`, which strict servers refuse.
func call(socket, method string, request, answer proto.Message) error {
	dial := func(_ context.Context, address string) (net.Conn, error) { return net.Dial("unix", address) }
	kubelet, err := grpc.Dial(socket, grpc.WithContextDialer(dial), grpc.WithTransportCredentials(insecure.NewCredentials()))
	check(err)
	defer kubelet.Close()
	return kubelet.Invoke(context.Background(), method, request, answer)
}
