package main

// The DRA driver writes a CDI spec for each claim that it prepares, in which a device sets DEVICE_name to the claim's
// name. It has no API client, so tests publish its ResourceSlices, and steer it through /var/lib/kubelet/plugins/NAME:
//
//	devices        a line "REQUEST DEVICE [SHARE]" for each device that a claim gets
//	health         a line "DEVICE HEALTH TIMEOUT [MESSAGE]" for each device that it reports on, five times a second
//	calls          a line "COPY /SERVICE/METHOD CLAIM" for each claim of a call, written when the call arrives
//	hold-METHOD    while it exists, such calls wait; they then go on even if the kubelet has died
//	fail-METHOD    while it exists, such calls report an error for each claim

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

type draDriver struct {
	driver
	copy     string
	services []string
	// Calls take turns, as they do in drivers that are built on Kubernetes' helper library.
	turn sync.Mutex
}

// startDRADriver serves the services, such as v1.DRAPlugin. Copies of one driver have sockets of their own.
func startDRADriver(name, copy string, services []string) net.Listener {
	d := &draDriver{driver: driver{name: name, folder: kubeletFolder + "/plugins/" + name}, copy: copy, services: services}
	check(os.MkdirAll(d.folder, 0o755))
	serve(d.endpoint(), d.answer)
	return serve(kubeletFolder+"/plugins_registry/"+name+"-"+copy+"-reg.sock", d.answer)
}

func (d *draDriver) endpoint() string {
	return d.folder + "/" + d.copy + ".sock"
}

func (d *draDriver) answer(method string, stream grpc.ServerStream) error {
	fullMethod, _ := grpc.MethodFromServerStream(stream)
	service := strings.TrimPrefix(path.Dir(fullMethod)[1:], "k8s.io.kubelet.pkg.apis.dra.")
	switch {
	case method == "GetInfo":
		return stream.SendMsg(&PluginInfo{Type: "DRAPlugin", Name: d.name, Endpoint: d.endpoint(), SupportedVersions: d.services})
	case method == "NotifyRegistrationStatus":
		request := &RegistrationStatus{}
		if err := stream.RecvMsg(request); err != nil {
			return err
		}
		fmt.Println("registered:", request.PluginRegistered, request.Error)
		return stream.SendMsg(&Empty{})
	case !slices.Contains(d.services, service):
		return status.Error(codes.Unimplemented, fullMethod)
	case method == "NodeWatchResources":
		return d.reportHealth(stream)
	}
	request := &Claims{}
	if err := stream.RecvMsg(request); err != nil {
		return err
	}
	for _, claim := range request.Claims {
		d.note("calls", d.copy+" "+fullMethod+" "+claim.Name)
	}
	d.turn.Lock()
	defer d.turn.Unlock()
	d.hold(method)
	if method == "NodePrepareResources" {
		answer := &PreparedClaims{Claims: map[string]*PreparedClaims_Claim{}}
		for _, claim := range request.Claims {
			answer.Claims[claim.Uid] = d.prepare(claim)
		}
		return stream.SendMsg(answer)
	}
	answer := &UnpreparedClaims{Claims: map[string]*UnpreparedClaims_Claim{}}
	for _, claim := range request.Claims {
		answer.Claims[claim.Uid] = d.unprepare(claim)
	}
	return stream.SendMsg(answer)
}

func (d *draDriver) specPath(claim *Claims_Claim) string {
	return "/etc/cdi/" + d.name + "-" + claim.Uid + ".json"
}

func (d *draDriver) prepare(claim *Claims_Claim) *PreparedClaims_Claim {
	if exists(d.folder + "/fail-NodePrepareResources") {
		return &PreparedClaims_Claim{Error: "told to fail"}
	}
	prepared, kind := &PreparedClaims_Claim{}, d.name+"/device"
	var edits []any
	for _, line := range d.lines("devices") {
		id := claim.Uid + "-" + line[1]
		device := &PreparedClaims_Device{RequestNames: line[:1], PoolName: "pool", DeviceName: line[1]}
		device.CdiDeviceIds, device.ShareId = []string{kind + "=" + id}, strings.Join(line[2:], "")
		prepared.Devices = append(prepared.Devices, device)
		variables := map[string]any{"env": []string{"DEVICE_" + line[1] + "=" + claim.Name}}
		edits = append(edits, map[string]any{"name": id, "containerEdits": variables})
	}
	spec, err := json.Marshal(map[string]any{"cdiVersion": "0.5.0", "kind": kind, "devices": edits})
	check(err)
	check(os.WriteFile(d.specPath(claim)+".new", spec, 0o644))
	check(os.Rename(d.specPath(claim)+".new", d.specPath(claim)))
	return prepared
}

func (d *draDriver) unprepare(claim *Claims_Claim) *UnpreparedClaims_Claim {
	if exists(d.folder + "/fail-NodeUnprepareResources") {
		return &UnpreparedClaims_Claim{Error: "told to fail"}
	}
	check(os.RemoveAll(d.specPath(claim)))
	return &UnpreparedClaims_Claim{}
}

func (d *draDriver) reportHealth(stream grpc.ServerStream) error {
	for ; stream.Context().Err() == nil; time.Sleep(200 * time.Millisecond) {
		report := &DeviceHealths{}
		for _, line := range d.lines("health") {
			timeout, err := strconv.ParseInt(line[2], 10, 64)
			check(err)
			report.Devices = append(report.Devices, &DeviceHealths_Device{
				Device:                    &DeviceHealths_Identifier{PoolName: "pool", DeviceName: line[0]},
				Health:                    DeviceHealths_Health(DeviceHealths_Health_value[line[1]]),
				LastUpdatedTime:           time.Now().Unix(),
				HealthCheckTimeoutSeconds: timeout,
				Message:                   strings.Join(line[3:], " "),
			})
		}
		if err := stream.SendMsg(report); err != nil {
			return err
		}
	}
	return nil
}

// lines returns the words of each line of a file that may be missing.
func (d *draDriver) lines(name string) (lines [][]string) {
	text, _ := os.ReadFile(d.folder + "/" + name)
	for _, line := range strings.Split(string(text), "\n") {
		if words := strings.Fields(line); len(words) > 0 {
			lines = append(lines, words)
		}
	}
	return lines
}

// printClaimHolders prints the claims that the pod resources API lists.
func printClaimHolders() {
	answer := &ClaimHolders{}
	check(call(podResourcesSocket, "/v1.PodResourcesLister/List", &Empty{}, answer))
	for _, pod := range answer.Pods {
		for _, container := range pod.Containers {
			for _, claim := range container.DynamicResources {
				for _, device := range claim.ClaimResources {
					fmt.Println(pod.Name, container.Name, claim.ClaimName, device.DriverName, device.PoolName, device.DeviceName, device.ShareId)
				}
			}
		}
	}
}
