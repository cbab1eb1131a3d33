// Runs the OpenTelemetry Collector's OTLP receiver on loopback, and appends what it decodes to the file "received".
package main

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net"
	"os"
	"slices"
	"strings"

	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/consumer/xconsumer"
	"go.opentelemetry.io/collector/pdata/pprofile"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
	"go.opentelemetry.io/collector/receiver/receivertest"
	"go.opentelemetry.io/collector/receiver/xreceiver"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// stacks gives each sample its process's name as its root.
func stacks(profile pprofile.Profile, tables pprofile.ProfilesDictionary) map[string]int64 {
	sums := map[string]int64{}
	for _, sample := range profile.Samples().All() {
		var names []string
		for _, location := range tables.StackTable().At(int(sample.StackIndex())).LocationIndices().All() {
			for _, line := range tables.LocationTable().At(int(location)).Lines().All() {
				function := tables.FunctionTable().At(int(line.FunctionIndex()))
				names = append(names, strings.ReplaceAll(tables.StringTable().At(int(function.NameStrindex())), ";", ":"))
			}
		}
		for _, index := range sample.AttributeIndices().All() {
			if attribute := tables.AttributeTable().At(int(index)); tables.StringTable().At(int(attribute.KeyStrindex())) == "process.executable.name" {
				names = append(names, attribute.Value().Str())
			}
		}
		slices.Reverse(names)
		sums[strings.Join(names, ";")] += sample.Values().At(0)
	}
	return sums
}

func main() {
	out := json.NewEncoder(must(os.Create("received")))
	consume := func(_ context.Context, all pprofile.Profiles) error {
		text := all.Dictionary().StringTable()
		for _, resource := range all.ResourceProfiles().All() {
			for _, profile := range resource.ScopeProfiles().At(0).Profiles().All() {
				must(0, out.Encode(map[string]any{
					"labels": resource.Resource().Attributes().AsRaw(), "time": uint64(profile.Time()), "stacks": stacks(profile, all.Dictionary()),
					"type": text.At(int(profile.SampleType().TypeStrindex())) + ":" + text.At(int(profile.SampleType().UnitStrindex())),
				}))
			}
		}
		return nil
	}
	// The receiver does not tell which port it has been given.
	probe := must(net.Listen("tcp", "127.0.0.1:0"))
	address := probe.Addr().String()
	must(0, probe.Close())

	factory := otlpreceiver.NewFactory().(xreceiver.Factory)
	config, background := factory.CreateDefaultConfig(), context.Background()
	must(0, confmap.NewFromStringMap(map[string]any{"protocols::http::endpoint": address}).Unmarshal(config))
	receiver := must(factory.CreateProfiles(background, receivertest.NewNopSettings(factory.Type()), config, must(xconsumer.NewProfiles(consume))))
	must(0, receiver.Start(background, componenttest.NewNopHost()))
	must(0, os.WriteFile("address", []byte(address), 0o600))
	fmt.Println("ready")
	select {}
}
