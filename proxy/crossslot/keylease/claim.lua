#!lua flags=allow-oom
-- Adds or renews claims in a lease table, and returns a claimState for each.
-- KEYS[1] is the table. ARGV has each claim and its duration in milliseconds, negated if it may only be renewed.
-- A field is a claim: a 32-digit ID, which is lower for older leases, and then 8 bytes for each key.
-- Its value is its expiry time in milliseconds, negated while it waits.
local key, call, may, abs = KEYS[1], redis.call, redis.acl_check_cmd, math.abs
if not may('HDEL', key, '') then return {err = 'NOPERM'} end
local time, claims = call('TIME'), call('HKEYS', key)
local now, stored_count, text = time[1] * 1000 + math.floor(time[2] / 1000), #claims, table.concat(claims)
-- changes has the new value of each claim, or 0 to remove it.
local changes, fields, states, longest = {}, {}, {}, 0
local function get(claim) return changes[claim] or tonumber(call('HGET', key, claim)) or 0 end
local function overlaps(own, other)
  if own:sub(33) == '********' or other:find('********', 1, true) then return true end
  for i = 33, #own, 8 do
    if other:find(own:sub(i, i + 7), 1, true) then return true end
  end
end
for i = 1, #ARGV, 2 do
  local own, duration, state = ARGV[i], 0 + ARGV[i + 1], 1
  local has_overlap = text ~= '' and overlaps(own, text)
  if has_overlap and get(own) > 0 then
    -- A claim that is still held is renewed even if it has expired, since any conflicting lease would have removed it.
  elseif duration < 0 then state = 4
  elseif has_overlap then
    for _, other in ipairs(claims) do
      if other ~= own and overlaps(own, other) then
        local expiry = get(other)
        if abs(expiry) < now then changes[other] = 0
        elseif other:sub(1, 32) < own:sub(1, 32) then state = 3
        elseif expiry > 0 and state == 1 then state = 2 end
      end
    end
  end
  if state < 3 then
    changes[own], longest = (now + abs(duration)) * (state == 1 and 1 or -1), math.max(longest, abs(duration))
    claims[#claims + 1], text = own, text .. own
    fields[#fields + 1] = own
    fields[#fields + 1] = ('%d'):format(changes[own])
  end
  states[#states + 1] = state
end
-- HSET precedes HDEL, because a script cannot recreate a key in a migrating slot.
if #fields > 0 then
  call('HSET', key, unpack(fields))
  local ttl = ('%d'):format(4 * longest)
  if may('PEXPIRE', key, ttl) then call('PEXPIRE', key, ttl, stored_count == 0 and 'NX' or 'GT') end
end
-- A busy table never expires, so each call also checks one claim for a proxy that has stopped.
local sample = stored_count > 0 and claims[now % stored_count + 1]
if sample and abs(get(sample)) < now - 30000 then changes[sample] = 0 end
for claim, value in pairs(changes) do
  if value == 0 then call('HDEL', key, claim) end
end
return states
