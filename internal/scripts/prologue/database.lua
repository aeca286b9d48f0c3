-- Initializes a run in an emulated database, like namespace.lua. It must agree with the format in package slots. All keys of a
-- run are in one slot, so they share one database prefix: that of the declared keys, or else of the first key that is built.
local count = #keys
keys[count] = nil
home = keys[1]
database = home and string.sub(home, 12, 15) or $DATABASE_ARGUMENT

for i = 1, count - 1 do
  forwarded = forwarded * 2
  if forwarded >= 1 then
    forwarded = forwarded - 1
  else
    local stored = keys[i]
    local name = string.sub(stored, 17)
    $STRIP_RULE_PREFIX
    keys[i] = name
    known[name] = stored
  end
end

-- first is the stored name of the run's first key, and first_tag a hash tag that is known to have its slot.
local first, first_tag = home
function get_database_prefix(base, key)
  local tag = string.match(base, '^[^{]*{([^}]+)}') or base
  first_tag = first_tag or first and (string.match(first, '^[^{]*{([^}]+)}', 17) or string.sub(first, 17))
  if tag ~= first_tag then
    $SLOT_FUNCTION
    local base_slot = slot(base)
    if not first then
      $DATABASE_TAG
      first = '{.' .. database_tag .. '}v1db' .. database .. ':' .. base
    elseif base_slot ~= slot(first) then
      $RAISE_ERROR
      refuse('CROSSSLOT the script used the key "' .. string.gsub(string.sub(key, 1, 100), '%c', ' ') .. '" in slot ' .. base_slot ..
        ', but its other keys are in slot ' .. slot(first) .. '; its earlier writes stay. Give the keys one hash tag, or use --key-rule')
    end
    first_tag = tag
  end
  return string.sub(first, 1, 16)
end

names = setmetatable(known, {__index = function(known, key)
  if type(key) ~= 'string' then $NON_STRING_KEY end
  local stored = key
  $ADD_RULE_PREFIX
  if string.find(stored, '^{%.....}v1db%d%d%d%d:') then
    $RAISE_ERROR
    refuse("ERR a script used a key that begins with a database prefix, which is reserved for Slotwise's own use")
  end
  stored = get_database_prefix(stored, key) .. stored
  known[key] = stored
  return stored
end})
